"""How text becomes tokens for one version of a model. During an upgrade, a model has two."""

from pydantic import ValidationError

from lockstep.cluster.rpc.messages import GroupInfo
from lockstep.deployments.config import ModelConfig
from lockstep.deployments.routing.input_processor import InputProcessor
from lockstep.engine.errors import StartupError, first_problem
from lockstep.engine.text.grammars import Grammars


class ModelVersion:
    """A tokenizer, chat format and grammar compiler, made from a group's own pinned settings."""

    def __init__(self, group: GroupInfo) -> None:
        try:
            config = ModelConfig.model_validate(group.config)
        except ValidationError as error:
            raise StartupError(
                f"its group is of another build: {first_problem(error)[1]}"
            ) from None
        self.limits = group.limits
        self.input_processor = InputProcessor(config)
        self.grammars = Grammars(self.input_processor.tokenizer, group.limits.end_tokens)
        if self.limits.task == "generate":
            self.grammars.warm_up()
        self._group = group

    def describes(self, group: GroupInfo) -> bool:
        ours = self._group
        return (group.config, group.fingerprint) == (ours.config, ours.fingerprint)

    def shares_tokens_with(self, group: GroupInfo) -> bool:
        theirs, ours = group.config, self._group.config
        sources = ("model", "revision", "tokenizer")
        return all(theirs[name] == ours[name] for name in sources)
