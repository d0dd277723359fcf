"""Which pods of this node have which devices. That is how an allocation shows before its prepare."""

from collections.abc import Iterable

from dra_driver.cluster.claims import Claims
from dra_driver.cluster.pods import Pods
from dra_driver.model.allocation import ResourceClaim
from dra_driver.model.objects import Pod, Tenancy
from dra_driver.model.slices import Pool
from dra_driver.node.board import Board


class Workloads:
    def __init__(self, pool: Pool, board: Board, pods: Pods, claims: Claims) -> None:
        self._pool = pool
        self._board = board
        self._pods = pods
        self._claims = claims
        # A claim's allocation cannot change while a bound pod uses it, so each is read once per pod.
        self._known: dict[tuple[str, str], ResourceClaim | None] = {}

    def post_pods(self) -> None:
        pods = self._pods.mirror.items
        self._board.post(pods=None if pods is None else tuple(pod for pod in pods if not pod.finished))

    def step(self) -> None:
        pods = self._board.node.pods
        if pods is None:
            # The last known allocations keep their devices safe until the API server is back.
            return
        self._board.post(tenancies=self._tenancies(pods))
        alive = {pod.metadata.uid for pod in pods}
        self._known = {key: claim for key, claim in list(self._known.items()) if key[0] in alive}

    def fetch(self) -> tuple[Tenancy, ...]:
        """As the API server has them now."""
        return self._tenancies(pod for pod in self._pods.mirror.fetch() if not pod.finished)

    def _tenancies(self, pods: Iterable[Pod]) -> tuple[Tenancy, ...]:
        tenancies = []
        for pod in pods:
            for name in pod.claim_names:
                claim = self._known.get((pod.metadata.uid, name))
                if claim is None or claim.status.allocation is None:
                    claim = self._known[pod.metadata.uid, name] = self._claims.named(
                        pod.metadata.namespace, name
                    )
                if claim and (results := claim.results(self._pool.driver, self._pool.node)):
                    held = frozenset(result.device for result in results if not result.admin_access)
                    tenancies.append(Tenancy(pod, claim, held))
        return tuple(tenancies)
