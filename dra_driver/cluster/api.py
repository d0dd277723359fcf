"""Plain JSON calls to the API server. The client's typed models would drop fields newer than they are."""

import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
import urllib3
from kubernetes import client, config

from dra_driver.model.errors import DriverError, TransientError

T = TypeVar("T")

RESOURCE_API = "/apis/resource.k8s.io/v1"
_CONNECT_TIMEOUT = 5.0
_TIMEOUT = 10.0
_CONNECTIONS = 16
# A watch on a connection that died silently would otherwise look like a quiet cluster.
_KEEP_ALIVE = [("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)]


class ApiError(DriverError):
    def __init__(self, message: str, status: int = 0, *, about: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.about = about
        """The object that the server's answer names. A 404 without one says nothing of any object."""


class ApiUnavailable(ApiError, TransientError):
    retry_after = 0.0


def path(*parts: str) -> str:
    """Joins a prefix and names, which stay names whatever they contain."""
    return "/".join((parts[0], *(quote(part, safe="") for part in parts[1:])))


class Api:
    def __init__(self, kubeconfig: str | None) -> None:
        self._kubeconfig = kubeconfig
        self._client = self._connect()
        self._throttled: dict[tuple[str, str], float] = {}

    def get(
        self, where: str, kind: type[T], query: Mapping[str, str] | None = None, timeout: float = _TIMEOUT
    ) -> T:
        with self._response("GET", where, query, None, None, timeout) as response:
            return _decode(response.data, kind, where)

    def send(
        self,
        method: str,
        where: str,
        body: object = None,
        *,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
    ) -> dict[str, Any]:
        with self._response(method, where, query, body, content_type, _TIMEOUT) as response:
            return _decode(response.data, dict[str, Any], where)

    def lines(self, where: str, query: Mapping[str, str], timeout: float) -> Iterator[bytes]:
        with self._response("GET", where, query, None, None, timeout) as response:
            rest = b""
            for chunk in response.stream(None):
                *lines, rest = (rest + chunk).split(b"\n")
                yield from lines

    @contextmanager
    def _response(
        self,
        method: str,
        where: str,
        query: Mapping[str, str] | None,
        body: object,
        content_type: str | None,
        timeout: float,
    ) -> Iterator[Any]:
        # Here, because a loop that some event wakes would otherwise ask again early.
        if (wait := self._throttled.get((method, where), 0) - time.monotonic()) > 0:
            early = ApiUnavailable(f"the API server is throttling {method} {where}", 429)
            early.retry_after = wait
            raise early
        headers = {"Accept": "application/json"} | ({"Content-Type": content_type} if content_type else {})
        _, url, headers, _, _ = self._client.param_serialize(
            method,
            where,
            query_params=list((query or {}).items()),
            header_params=headers,
            auth_settings=["BearerToken"],
        )
        response = None
        try:
            limits = min(_CONNECT_TIMEOUT, timeout), timeout
            response = self._client.call_api(method, url, headers, body, _request_timeout=limits).response
            if response.status >= 300:
                raise self._refusal(method, where, response)
            yield response
        except (urllib3.exceptions.HTTPError, OSError, client.ApiException) as error:
            cause = getattr(error, "reason", None) or error
            raise ApiUnavailable(f"the API server cannot be reached: {type(cause).__name__}") from None
        finally:
            if response is not None and not response.closed:
                response.close()

    def _refusal(self, method: str, where: str, response: Any) -> ApiError:
        try:
            said = msgspec.json.decode(response.data, type=dict[str, Any])
        except msgspec.DecodeError:
            said = {}
        cause = said.get("message", response.reason)
        message = f"the API server refused {method} {where} ({response.status}): {cause}"
        if response.status == 401:
            # The file may be half written. The next refusal loads it again.
            with suppress(DriverError):
                self._client = self._connect()
        if response.status not in (401, 408, 429) and response.status < 500:
            return ApiError(message, response.status, about=(said.get("details") or {}).get("name", ""))
        error = ApiUnavailable(message, response.status)
        wait = response.headers.get("Retry-After", "")
        error.retry_after = min(float(wait), 60) if wait.isdigit() else 0
        now = time.monotonic()
        standing = {call: until for call, until in self._throttled.items() if until > now}
        self._throttled = standing | {(method, where): now + error.retry_after}
        return error

    def _connect(self) -> Any:
        settings = client.Configuration()
        try:
            if self._kubeconfig:
                config.load_kube_config(self._kubeconfig, client_configuration=settings, persist_config=False)
            else:
                config.load_incluster_config(client_configuration=settings)
        except Exception as error:  # The loader lets all sorts through.
            source = self._kubeconfig or "the pod's service account"
            cause = " ".join(str(error).split())
            raise DriverError(f"cannot load {source}: {cause} Check --kubeconfig.") from None
        settings.retries = False
        settings.connection_pool_maxsize = _CONNECTIONS
        settings.socket_options = [
            (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
            (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
            *(
                (socket.IPPROTO_TCP, getattr(socket, name), value)
                for name, value in _KEEP_ALIVE
                if hasattr(socket, name)
            ),
        ]
        if not settings.verify_ssl:
            urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
        connection = client.ApiClient(settings)
        connection.user_agent = "gpu-dra"
        return connection


def _decode(content: bytes, kind: type[T], where: str) -> T:
    try:
        return msgspec.json.decode(content, type=kind)
    except msgspec.DecodeError as error:
        raise ApiUnavailable(f"the answer to {where} makes no sense: {error}") from None
