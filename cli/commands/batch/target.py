"""What answers a batch: a running server, or a MODEL. One output never mixes two models."""

import argparse
from collections.abc import Mapping
from pathlib import Path

from lockstep.cli.client.endpoint import Endpoint
from lockstep.cli.client.targets import is_url, model_settings
from lockstep.cli.commands.batch.output import Source
from lockstep.engine.errors import LockstepError

Answers = Mapping[str, Source]  # by the id of a line
Names = Mapping[str, str | None]  # the model that each line asks for, if any, by its id


class RunningServer:
    """A server that is already up. Its models are known only by their names."""

    advice = "--model replaces the name in every line"
    checkpoint = None

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def check(self, names: Names, answers: Answers) -> None:
        """Refuse another default model. A line that names its own has that name in its id."""
        if not (earlier := {each.model for id, each in answers.items() if not names[id]} - {None}):
            return
        try:
            first = self._endpoint.first_model()
        except LockstepError:
            if len(answers) == len(names):  # a finished batch needs no server
                return
            raise
        for model in earlier:
            _require_same(model, first)


class StartedModel:
    """A MODEL that the batch serves itself. It is checked first, since starting may take hours."""

    advice = "--served-model-name makes MODEL answer to another name"

    def __init__(self, model: str, revision: str | None, served_name: str | None) -> None:
        located = str(folder.resolve()) if (folder := Path(model).expanduser()).is_dir() else model
        self.checkpoint = f"{located}@{revision}" if revision else located
        self._name = served_name or model

    def check(self, names: Names, answers: Answers) -> None:
        for source in set(answers.values()):
            if source.checkpoint:
                _require_same(source.checkpoint, self.checkpoint)
            else:
                _require_same(source.model, self._name)
        asked = {name for id, name in names.items() if id not in answers}
        if asked and asked.isdisjoint([None, self._name]):
            raise LockstepError(
                f"the lines ask for {min(map(str, asked))[:200]!r}, not {self._name!r}: "
                f"{self.advice}"
            )


Target = RunningServer | StartedModel


def target_of(options: argparse.Namespace) -> Target:
    settings = model_settings(options, [options.target])
    if is_url(options.target):
        return RunningServer(Endpoint.at(options.target, options.api_key))
    return StartedModel(options.target, settings.get("revision"), settings.get("served_model_name"))


def _require_same(earlier: str | None, now: str) -> None:
    """Refuse a change of model. Names are compared as paths: a folder has many spellings."""
    if earlier and Path(earlier).resolve() != Path(now).resolve():
        raise LockstepError(
            f"the output holds answers of {earlier[:200]!r}, not of {now[:200]!r}: "
            "resume with that model, or name a new file"
        )
