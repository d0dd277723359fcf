"""The plugin as the kubelet sees it: a DRA socket, and a registration socket that points to it."""

import threading
from collections.abc import Callable

import grpc

from dra_driver.kubelet import health
from dra_driver.kubelet.dra import DraService
from dra_driver.kubelet.sockets import SocketPaths, SocketServer
from dra_driver.kubelet.stubs import registration_pb2 as wire

_DRA_THREADS = 128


class Plugin:
    def __init__(
        self,
        driver: str,
        paths: SocketPaths,
        dra: DraService,
        health_service: health.HealthService,
        on_registration: Callable[[bool, str], None],
    ) -> None:
        self._info = wire.PluginInfo(
            type="DRAPlugin",
            name=driver,
            endpoint=str(paths.dra),
            supported_versions=["v1.DRAPlugin", *health.SERVICES],
        )
        self._on_registration = on_registration
        self._health = health_service
        self._closing = threading.Event()
        self._dra = SocketServer(
            paths.dra, [dra.handler(), *health_service.handlers(self._closing)], _DRA_THREADS
        )
        try:
            # A server of its own: GetInfo has one second, however many prepares are waiting.
            self._registration = SocketServer(paths.registration, [self._handler()], 2)
        except BaseException:
            self._dra.stop(0)
            raise

    @property
    def in_place(self) -> bool:
        return self._dra.in_place and self._registration.in_place

    @property
    def has_dra_socket(self) -> bool:
        return self._dra.in_place

    def stop(self, grace: float) -> None:
        """Deregisters, then lets the calls under way finish."""
        self._registration.unlink()
        self._registration.stop(0)
        self._closing.set()
        self._health.changed()
        self._dra.stop(grace)

    def _handler(self) -> grpc.GenericRpcHandler:
        return grpc.method_handlers_generic_handler(
            "pluginregistration.Registration",
            {
                "GetInfo": grpc.unary_unary_rpc_method_handler(
                    lambda request, context: self._info,
                    wire.InfoRequest.FromString,
                    wire.PluginInfo.SerializeToString,
                ),
                "NotifyRegistrationStatus": grpc.unary_unary_rpc_method_handler(
                    self._notify,
                    wire.RegistrationStatus.FromString,
                    wire.RegistrationStatusResponse.SerializeToString,
                ),
            },
        )

    def _notify(
        self, status: wire.RegistrationStatus, _: grpc.ServicerContext
    ) -> wire.RegistrationStatusResponse:
        self._on_registration(status.plugin_registered, status.error)
        return wire.RegistrationStatusResponse()
