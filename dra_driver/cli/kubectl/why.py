"""`kubectl gpu why`."""

import click

from dra_driver.cli import options
from dra_driver.cli.kubectl import names, target
from dra_driver.cli.kubectl.text import say, say_json
from dra_driver.model.errors import DriverError


@click.command()
@click.argument("pods", nargs=-1, metavar="[POD]...", shell_complete=names.pods)
@options.output("table", "json")
@target.flags
@click.pass_context
def why(ctx: click.Context, pods: tuple[str, ...], output: str) -> None:
    """Say why a pod has no GPU yet. Without POD, say it of each pending pod that asks for one."""
    from dra_driver.model.fleet.why import Explainer

    wanted = [name.removeprefix("pod/") for name in pods]
    for name in wanted:
        target.checked_name(ctx, why.params[0], name)
    cluster = target.Target(ctx)
    namespace = cluster.own_namespace()
    fields = (
        [f"metadata.name={wanted[0]}"] if len(wanted) == 1 else [] if wanted else ["status.phase=Pending"]
    )
    found = {pod.metadata.name: pod for pod in cluster.fleet.pods(namespace, *fields)}
    if missing := [name for name in wanted if name not in found]:
        raise DriverError(f"there is no pod {missing[0]} in {namespace}. Name its namespace with -n.")
    explainer = Explainer(cluster.fleet.around(namespace))
    answers = [explainer.why(found[name]) for name in wanted or found]
    answers = [each for each in answers if wanted or each.cause != "no-request"]
    if output == "json":
        say_json({"pods": answers})
        return
    for sentence in [each.sentence for each in answers] or [f"No pod in {namespace} waits for a GPU."]:
        say(sentence)
