"""Sources that talk nonsense or say nothing give no opinion."""

from contextlib import closing

import pytest

from dra_driver.model.errors import DriverError
from dra_driver.model.health_config import Threshold
from dra_driver.model.opinions import Opinion
from dra_driver.node.sources import grpc_health, prometheus
from tests.support.health_servers import HealthService, MetricsEndpoint

RULES = (Threshold("temp", above=90),)


@pytest.fixture
def endpoint():
    with closing(MetricsEndpoint()) as one:
        yield one


def test_a_scrape_reads_only_the_rules_metrics(endpoint):
    endpoint.body = b'# TYPE temp counter\ntemp{gpu="1"} 95 1700000000\ntemp_max{gpu="2"} 99\nbroken{\n'
    assert prometheus.ask(endpoint.url, RULES, 30) == [Opinion("", "", "1", "temp", "temp is above 90")]


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (500, b"temp 95\n"),
        (302, b""),
        (200, b"\xff\xfe"),
        (200, b'temp{gpu="1} 95\n'),
        (200, b"temp hot\n"),
        (200, b"temp " + b"9" * 400 + b"\n"),
        pytest.param(200, b"#" * (prometheus.MAX_BYTES + 1), id="huge"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_scrape_is_an_error(endpoint, status, body):
    endpoint.status, endpoint.body = status, body
    with pytest.raises(DriverError):
        prometheus.ask(endpoint.url, RULES, 30)


def test_a_silent_endpoint_is_an_error(endpoint):
    endpoint.awake.clear()
    with pytest.raises(DriverError, match="Timeout"):
        prometheus.ask(endpoint.url, RULES, 0.1)


def test_a_service_counts_only_when_it_makes_sense(short_tmp):
    socket = str(short_tmp / "health.sock")
    with pytest.raises(DriverError, match="UNAVAILABLE"):
        grpc_health.ask(socket, 30)
    with closing(HealthService(socket)) as service:
        service.states = [{"ID": "0", "Health": "Unhealthy"}, {"ID": "1", "Health": "so-so"}]
        assert grpc_health.ask(socket, 30) == [Opinion(index="0", complaint="unhealthy")]
        service.garbage = b"\xff\xff\xff"
        with pytest.raises(DriverError, match="INTERNAL"):
            grpc_health.ask(socket, 30)
        service.awake.clear()
        with pytest.raises(DriverError, match="DEADLINE_EXCEEDED"):
            grpc_health.ask(socket, 0.1)
