import trustme


def tls_folder(path, authority=None, **options):
    """Write a new certificate, its key and its authority, and return the folder."""
    authority = authority or trustme.CA()
    certificate = authority.issue_cert("coordinator.test", **options)
    path.mkdir()
    authority.cert_pem.write_to_path(path / "ca.crt")
    certificate.cert_chain_pems[0].write_to_path(path / "tls.crt")
    certificate.private_key_pem.write_to_path(path / "tls.key")
    return path
