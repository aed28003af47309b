# The script's machine and the hosts must reach each other, which they do within one security group.
aws:
  security_group_name: closure-coordinator
