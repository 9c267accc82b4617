"""Print the file that makes `serve deploy` do what `lockstep serve --address` does."""

import argparse

import yaml

from lockstep.cli.settings.server import add_settings, read_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)


def run(options: argparse.Namespace) -> None:
    config = read_settings(options)

    from lockstep.deployments.application import serve_config

    print(yaml.safe_dump(serve_config(config), sort_keys=False, allow_unicode=True), end="")
