import threading
from contextlib import ExitStack

import pytest
import uvicorn

import gearline.server
from gearline.server.listening import bound_socket
from gearline.text import Embedder, Reranker
from tests.server.clients import Client
from tests.text import models


@pytest.fixture(autouse=True, scope="session")
def no_key():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("GEARLINE_API_KEY", raising=False)
        patch.setenv("no_proxy", "*")
        yield


@pytest.fixture(scope="session")
def text_models(tmp_path_factory):
    with (
        Embedder(models.embedder_folder(tmp_path_factory.mktemp("embedder"))) as embedder,
        Reranker(models.reranker_folder(tmp_path_factory.mktemp("reranker"))) as reranker,
    ):
        yield {"some/embedder": embedder, "reranker": reranker}


@pytest.fixture(scope="module")
def serve():
    """Starts a real server on the loopback address, which lasts to the module's end, and gives a client of it."""

    def start(served, **options):
        application, listener = gearline.server.app(served, **options), bound_socket("127.0.0.1", 0, no_auth=False)
        listener.listen(128)
        server = uvicorn.Server(uvicorn.Config(application, log_config=None, proxy_headers=False, ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        client = Client(listener.getsockname()[1], application.service)
        thread.start()
        joining.callback(thread.join)
        stopping.callback(setattr, server, "should_exit", True)
        return client

    with ExitStack() as joining, ExitStack() as stopping:
        yield start
