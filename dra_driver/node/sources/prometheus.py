"""Scrapes a Prometheus endpoint."""

import time

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from dra_driver.model.errors import DriverError
from dra_driver.model.health_config import Threshold
from dra_driver.model.opinions import Opinion, Sample, judge

MAX_BYTES = 8 << 20


def ask(url: str, rules: tuple[Threshold, ...], timeout: float) -> list[Opinion]:
    wanted = tuple(rule.metric for rule in rules)
    try:
        lines = [line for line in _fetch(url, timeout).decode().splitlines() if line.startswith(wanted)]
        families = text_string_to_metric_families("\n".join(lines))
        samples = [Sample(s.name, s.labels, float(s.value)) for family in families for s in family.samples]
    except (ValueError, IndexError, OverflowError):
        raise DriverError("its answer is not in Prometheus's text format") from None
    return judge(samples, rules)


def _fetch(url: str, timeout: float) -> bytes:
    """The limits cover the whole answer, so that a server cannot hold the driver by dripping."""
    deadline, body = time.monotonic() + timeout, bytearray()
    try:
        with urllib3.PoolManager() as pool:
            response = pool.request("GET", url, timeout=timeout, retries=False, preload_content=False)
            with response:
                if response.status != 200:
                    raise DriverError(f"it answered with HTTP {response.status}")
                while chunk := response.read1(1 << 16):
                    body += chunk
                    if len(body) > MAX_BYTES or time.monotonic() > deadline:
                        raise DriverError(f"its answer is over 8 MiB or took over {timeout:g} s")
    except (urllib3.exceptions.HTTPError, OSError) as error:
        raise DriverError(type(error).__name__) from None
    return bytes(body)
