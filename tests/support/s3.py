"""An S3 server on loopback."""

import os
from contextlib import contextmanager

from upath import UPath


@contextmanager
def serve_local_bucket(monkeypatch, directory):
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    variables = {
        "ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "ACCESS_KEY_ID": "test",
        "SECRET_ACCESS_KEY": "test",
        "DEFAULT_REGION": "eu-west-1",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": str(directory / "none"),
        "SHARED_CREDENTIALS_FILE": str(directory / "none"),
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    s3fs.S3FileSystem.clear_instance_cache()
    path = UPath(f"s3://{directory.name.replace('_', '-').lower()}")
    path.fs.call_s3("create_bucket", Bucket=path.drive, CreateBucketConfiguration={"LocationConstraint": "eu-west-1"})
    yield path
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


def upload_files(directory, target):
    for file in directory.iterdir():
        (target / file.name).write_bytes(file.read_bytes())
