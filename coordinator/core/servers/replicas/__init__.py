"""Objects of which every host keeps a whole copy, so that any host may go.

`members` says who has a replica and how far each has got. `log` gives them the same changes in the
same order. `exchanges` has them add up a step, and `jobs` saves and restores. `routes` gives each
worker its replica, and `suspicions` works around silent hosts. `outages` waits when all are
silent. `group` joins these, and stands in for one server.
"""
