"""A scripted registry with several repositories, each of which has only its own blobs."""

import contextlib

import oci
from registries import Request, scripted, serving


class CatalogueRequest(Request):
    def do_HEAD(self):
        self.do_GET()


@contextlib.contextmanager
def catalogue(folder, **images):
    """Serves each list of layers as a repository's one image. The server has the repositories'
    `layouts`, and lists in `fetched` the blobs that it has sent."""
    def answer(request):
        try:
            body = request.content(server.layouts[request.route.split("/")[2]])
        except FileNotFoundError:
            return request.reply(404)
        if request.command == "HEAD":
            return request.reply(200, Content_Length=len(body))
        server.fetched.append(oci.digest(body))
        request.reply(200, body)

    with scripted(answer) as server:
        server.RequestHandlerClass = CatalogueRequest
        server.layouts = {name: serving(layers, folder / name) for name, layers in images.items()}
        server.fetched = []
        yield server
