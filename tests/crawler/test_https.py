import os
import shutil
import ssl
import subprocess
import sys

import pytest

from gpulinks.errors import InputError

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")


def test_https_requires_trusted_certificate(network, output, tmp_path):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out own.pem -subj /CN=test"
    command = ["openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "own.pem", tmp_path / "key.pem")
    site = network.start_site(tls)
    page = site.add_page("/", site.add_image("/a.jpg"))

    with pytest.raises(InputError, match="certificate is not trusted"):
        output.crawl(page)
    assert not site.pop_request_counts()

    # OpenSSL reads the variable when aiohttp is imported.
    environment = os.environ | {"SSL_CERT_FILE": str(tmp_path / "own.pem")}
    subprocess.run([sys.executable, "-m", "gpulinks", "crawl", page, "-o", output.path], env=environment, check=True)
    assert output.list_saved_paths() == ["/", "/a.jpg"]
