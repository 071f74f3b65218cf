"""Requests to a web server, and to wherever it redirects them."""

import asyncio
import contextlib
import string
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urljoin

from imagestore._format.manifest import MANIFEST
from imagestore._storage.remote.failures import ReplyError, is_busy
from imagestore._storage.remote.transports import (
    MAX_CONCURRENT_REQUESTS,
    SECONDS_OF_SILENCE,
    SECONDS_TO_CONNECT,
    Reply,
    Span,
    file_system,
    range_header,
    read_reply,
)
from imagestore._storage.remote.url import Url

if TYPE_CHECKING:
    import aiohttp

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_CREDENTIAL_HEADERS = ("authorization", "cookie", "proxy-authorization")
_CREDENTIAL_OPTIONS = ("auth", "cookies")


class HttpTransport:
    """Once the server has redirected a request, each file's link is looked up once, and kept until it fails."""

    def __init__(self, url: Url, options: Mapping[str, Any]) -> None:
        import aiohttp
        import yarl

        timeout = aiohttp.ClientTimeout(sock_connect=SECONDS_TO_CONNECT, sock_read=SECONDS_OF_SILENCE)
        client = {"timeout": timeout, **options.get("client_kwargs", {})}
        session_headers = dict(client.pop("headers", None) or {})  # A session would send these to every host.
        self._fs = file_system("http", options, asynchronous=True, client_kwargs=client)
        self._options = dict(self._fs.kwargs)
        self._params = self._options.pop("params", None)
        self._follows = self._options.pop("allow_redirects", True)
        self._most_redirects = self._options.pop("max_redirects", 0) or _MOST_REDIRECTS
        headers = {**session_headers, **self._options.pop("headers", {}), "Accept-Encoding": "identity"}
        self.headers = {name.title(): value for name, value in headers.items()}
        self._root = yarl.URL(url.with_user.replace("#", "%23"), encoded=self._fs.encoded)
        self._query = url.query
        self._session: aiohttp.ClientSession | None = None
        self._connecting = asyncio.Lock()
        self._has_redirected, self._links_last = False, True
        self._links: dict[str, str] = {}
        self._looking_up: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def get(self, name: str, span: Span | None) -> Reply:
        if name == MANIFEST:
            self._links.clear()  # They may lead to the files of an earlier version.
        if not (span and self._has_redirected and self._links_last):
            return await self.follow(self._own_link(name), span)
        for _ in range(2):  # A link that was kept may have expired, so a fresh one is tried too.
            link = await self._link(name)
            try:
                reply = await self.follow(link or self._own_link(name), span)
            except Exception as error:
                self._forget(name, link)
                if not isinstance(error, ReplyError) or error.transient or is_busy(error):
                    raise
            else:
                self._forget(name, "")  # A look-up that failed is made again for later requests.
                return reply
        reply = await self.follow(self._own_link(name), span)
        if link not in ("", self._own_link(name)):
            self._links_last = False  # This server signs a link for one method or range only.
        return reply

    async def follow(self, link: str, span: Span | None) -> Reply:
        """Get a URL just as it is written, since a signature covers its very bytes."""
        headers = {"Range": range_header(span)} if span else {"Cache-Control": "no-cache"}
        async with self._request("GET", link, headers) as (_, response):
            return await read_reply(response.status, response.headers, span, response.read)

    def _own_link(self, name: str) -> str:
        import yarl

        link = f"{self._root}/{name}{self._query}"
        if self._params:
            link += ("&" if self._query else "?") + yarl.URL().with_query(self._params).raw_query_string
        return link

    async def _link(self, name: str) -> str:
        """Where a file's redirects end, or "" if that could not be found out."""
        async with self._looking_up[name]:
            if name not in self._links:
                link = ""
                with contextlib.suppress(Exception):  # The requests for ranges will meet the failure, and report it.
                    # No range is asked for, as the link might then be signed for that range alone.
                    async with self._request("HEAD", self._own_link(name), {}) as (last, response):
                        may_succeed_later = response.status == 401 or is_busy(ReplyError(status=response.status))
                        link = "" if may_succeed_later else last
                self._links[name] = link
            return self._links[name]

    def _forget(self, name: str, link: str) -> None:
        if self._links.get(name) == link:  # Another request may have found a newer one.
            del self._links[name]

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, link: str, headers: dict[str, str]
    ) -> AsyncIterator[tuple[str, "aiohttp.ClientResponse"]]:
        """The last link of a request, and its response. aiohttp's own redirects would quote each link again."""
        session = self._session or await self._connect()
        for _ in range(self._most_redirects):
            async with session.request(method, **self._arguments(link, headers), allow_redirects=False) as response:
                location = response.headers.get("location")
                if not (response.status in _REDIRECTS and location and self._follows):
                    yield link, response
                    return
            self._has_redirected = True
            # Only what cannot stand in a request at all, such as a space, is quoted.
            link = urljoin(link, quote(location, string.punctuation, errors="surrogateescape"))
        raise ReplyError("the server redirects without end")

    def _arguments(self, link: str, headers: dict[str, str]) -> dict[str, Any]:
        """aiohttp's arguments for a link. Credentials go only to the server that they were given for."""
        import yarl

        url, root, headers, options = yarl.URL(link, encoded=True), self._root, self.headers | headers, self._options
        if (url.scheme, url.host, url.port) != (root.scheme, root.host, root.port):
            headers = {name: value for name, value in headers.items() if name.lower() not in _CREDENTIAL_HEADERS}
            options = {name: value for name, value in options.items() if name not in _CREDENTIAL_OPTIONS}
        elif "@" in root.raw_authority and "@" not in url.raw_authority:
            url = url.with_user(root.user).with_password(root.password)
        return {"url": url, "headers": headers, **options}

    async def _connect(self) -> "aiohttp.ClientSession":
        import aiohttp

        async with self._connecting:
            if "connector" not in self._fs.client_kwargs:
                self._fs.client_kwargs["connector"] = aiohttp.TCPConnector(limit=MAX_CONCURRENT_REQUESTS)
            self._session = await self._fs.set_session()
            return self._session

    async def call(
        self, method: str, name: str, *, local: str | None = None, data: bytes | None = None, **options: Any
    ) -> Any:
        # Nothing is uploaded over HTTP, so the only call that gets here is `size`.
        raise ReplyError("the server does not say how long its files are")

    async def close(self) -> None:
        if self._session:
            await self._session.close()
