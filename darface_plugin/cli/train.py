"""`darface train`."""

from darface_plugin._utils.overrides import split_overrides
from darface_plugin.cli.options import Arguments, Config, Host, Overrides, Script, print_host_device


def train(
    config: Config, arguments: Arguments = None, overrides: Overrides = None, script: Script = None, host: Host = None
) -> None:
    """Check a config, then train with arcface_torch's script and DArFace. For several GPUs, launch it with torchrun."""
    from darface_plugin.host.plan.checks import open_checked_plan
    from darface_plugin.host.runner import Run

    print_host_device()
    with open_checked_plan(config, split_overrides(overrides), script, host, arguments or ()) as plan:
        Run(plan).train()
