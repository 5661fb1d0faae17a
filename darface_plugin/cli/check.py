"""`darface check`."""

from darface_plugin._utils.overrides import split_overrides
from darface_plugin.cli.options import Arguments, Config, Host, Overrides, Script, print_host_device


def check(
    config: Config, arguments: Arguments = None, overrides: Overrides = None, script: Script = None, host: Host = None
) -> None:
    """Report every problem in the environment, the config and the data at once, without writing any file."""
    from darface_plugin.host.plan.checks import open_checked_plan

    print_host_device()
    with open_checked_plan(config, split_overrides(overrides), script, host, arguments or ()) as plan:
        for key in plan.extensions:
            print(f"darface: {key} is {plan.cfg[key]}.")
        dataset_summary = f"{plan.cfg['num_image']:,} images of {plan.cfg['num_classes']:,} classes"
        print(f"No problems. {dataset_summary}, recipe {plan.plugin_config.recipe}, output in {plan.output_directory}.")
