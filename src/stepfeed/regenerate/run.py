"""Runs a recipe's `regenerate` section: it keeps the engines busy, and writes the new chats in the source's order."""

import dataclasses
import inspect
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from stepfeed.checks import check_int
from stepfeed.config.recipe import Recipe
from stepfeed.documents import digest
from stepfeed.engines.background import Background
from stepfeed.engines.engine import Failure, Invalid, Refused, Unavailable
from stepfeed.engines.generation import Sampling
from stepfeed.errors import BadRecord, DataError, EngineError, printable
from stepfeed.notices import Notices
from stepfeed.regenerate.output import Output
from stepfeed.regenerate.turns import ChatRewriter
from stepfeed.rollouts import Rollouts, arguments
from stepfeed.rollouts.connectors import Updates
from stepfeed.rollouts.episode import Rejected
from stepfeed.rollouts.fleet import Fleet
from stepfeed.rollouts.generating import EpisodeWriter
from stepfeed.rollouts.leader import allow_open_files
from stepfeed.rollouts.prompts import Prompt
from stepfeed.rollouts.run import Run
from stepfeed.sources.source import named_sources

_KEYS = (  # of `Rollouts`, which the section shares
    *("sources", "model", "tokenizer", "chat_template", "template_args", "escape_special_tokens", "on_bad_record"),
    *("max_new_tokens", "seq_len", "temperature", "top_p", "top_k", "seed", "cache_dir"),
    *("urls", "launch", "device", "served_name", "api_key", "keepalive", "timeout", "retries", "concurrency"),
)
_FROM_DATA = ("tokenizer", "chat_template", "template_args", "escape_special_tokens", "seq_len", "cache_dir")
_DEFAULTS = {"max_new_tokens": 1024, "seq_len": 8192, "temperature": 0.0, "concurrency": 256}
_MOST_WAITING = 16  # times `concurrency`: the finished chats that wait for an earlier one
_MOST_FAILURES = 100  # in a row


class Summary(NamedTuple):
    """What the output holds."""

    counts: Counter[str]
    resumed: int  # how many of the source's records an earlier run had done
    output: Path
    log: Path
    first_failure: str | None


class _Rewritten(NamedTuple):
    """The outcome for one record."""

    prompt: Prompt
    record: dict[str, Any] | None
    counts: Counter[str]
    reason: str = ""
    is_engines_fault: bool = False


def regenerate(recipe: Recipe, progress: Callable[[float], None]) -> Summary:
    section = recipe.section("regenerate", (*_KEYS, "output", "limit"))
    for key in ("sources", "output"):
        if not section.get(key):
            raise recipe.error(f"regenerate.{key} is missing. Add it.")
    path = Path(recipe.resolve(str(section.pop("output"))))
    if (limit := section.pop("limit", None)) is not None:
        limit = check_int("regenerate.limit", limit, 1)
    given = _arguments(recipe, section, path)
    run = Run.of(given)
    with ExitStack() as stack:
        prompts = stack.enter_context(closing(run.setup.prompts))
        output = stack.enter_context(closing(Output(path, _settings(run, given), prompts.count(), limit)))
        resumed = output.done
        if resumed < output.total:
            _Job(run, path, stack).fill(output, given.concurrency, progress)
        counts = output.counts + Counter(bad_records=len(prompts.bad_records()))
        return Summary(counts, resumed, path, output.log_path, output.first_failure)


class _Job:
    """The running engines."""

    def __init__(self, run: Run, path: Path, stack: ExitStack) -> None:
        self._run = run
        self._notices = Notices()
        servers = stack.enter_context(ExitStack())  # launched servers must outlive the background's last call
        self._background = stack.enter_context(closing(Background(1)))
        engines = run.engines
        limits = engines.model.vocabulary, engines.retries
        # Logprobs are not used, so the fleet need not check them for the run's sampling.
        self._fleet = Fleet(self._background, run.transport, Sampling(), *limits, self._notices, None)
        logs = path.with_name(f"{path.name}.servers")
        for connector in engines.start(logs, run.setup.generation, Updates(0, False, False), servers):
            self._background.submit(self._fleet.add(connector)).result()

    def fill(self, output: Output, concurrency: int, progress: Callable[[float], None]) -> None:
        allow_open_files(concurrency)
        unwritten = deque[Future[_Rewritten]]()
        running: set[Future[_Rewritten]] = set()
        failed = list[_Rewritten]()  # in a row; they are logged only once it is clear that the setup is not at fault
        number = output.done
        while number < output.total or unwritten:
            while number < output.total and len(running) < concurrency and len(unwritten) < _MOST_WAITING * concurrency:
                prompt = self._run.setup.prompts.at(number)
                assert prompt is not None
                unwritten.append(self._background.submit(self._rewrite(number, prompt)))
                running.add(unwritten[-1])
                number += 1
            _, running = wait(running, 1.0, FIRST_COMPLETED)
            while unwritten and unwritten[0].done():
                _write(unwritten.popleft().result(), failed, output)
            self._notices.warn_pending()
            progress((number - len(running)) / output.total)
        if failed and not output.counts["records"]:
            raise _too_many(failed)
        _log_failures(failed, output)

    async def _rewrite(self, number: int, prompt: Prompt) -> _Rewritten:
        setup = self._run.setup
        rewriter = ChatRewriter(setup.generation, EpisodeWriter(setup.generation, self._fleet, (setup.seed, number, 0)))
        try:
            return _Rewritten(prompt, await rewriter.rewrite(prompt.fields), rewriter.counts)
        except (BadRecord, Rejected, Refused, Invalid) as failure:
            return _Rewritten(prompt, None, Counter(), str(failure).rstrip("."), isinstance(failure, Failure))
        except Unavailable as outage:
            raise EngineError(f"No server can generate: {outage}. Start one, and run the command again.") from None


def _write(result: _Rewritten, failed: list[_Rewritten], output: Output) -> None:
    if result.record is None:
        failed.append(result)
        if output.counts["records"] and not result.is_engines_fault:
            _log_failures(failed, output)
        elif len(failed) >= _MOST_FAILURES:
            raise _too_many(failed)
        return
    _log_failures(failed, output)
    origin: dict[str, Any] = {"file": printable(result.prompt.file), "line": result.prompt.line}
    output.add(result.record | {"origin": origin | {"cut": bool(result.counts["cut"])}}, result.counts)


def _log_failures(failed: list[_Rewritten], output: Output) -> None:
    for result in failed:
        output.add_failure(printable(f"{result.prompt.file}:{result.prompt.line}: {result.reason}"))
    failed.clear()


def _too_many(failed: list[_Rewritten]) -> DataError:
    last = failed[-1]
    cause = f"{len(failed)} record(s) in a row failed, this one since {last.reason}"
    return DataError(f"{cause}. Mend that, and run the command again.", last.prompt.file, last.prompt.line)


def _arguments(recipe: Recipe, section: dict[str, Any], path: Path) -> SimpleNamespace:
    """Return the arguments of rollouts that generate as the section says. Other sections give defaults."""
    data = recipe.section("data", None)
    inherited = {key: data[key] for key in _FROM_DATA if data.get(key) is not None}
    inherited["model"] = recipe.section("teacher", None).get("model")
    own = {key: value for key, value in section.items() if value is not None}
    unused = {"group_size": 1, "groups_per_step": 1, "run_dir": str(path.parent)}
    options = _DEFAULTS | inherited | own | unused | {"shuffle": False, "prove_weights": False}
    if not options["model"]:
        raise recipe.error("the teacher is not named. Set regenerate.model, or pass --model.")
    signature = inspect.signature(Rollouts)
    as_rollouts = dataclasses.replace(recipe, sections={"rollouts": options})
    given = arguments.from_recipe(as_rollouts, signature, {"reward": lambda record, episode: 0.0})
    sources = named_sources(given["sources"]).items()
    given["sources"] = [dataclasses.replace(source, name=name, weight=None) for name, source in sources]
    return SimpleNamespace(**{name: parameter.default for name, parameter in signature.parameters.items()} | given)


def _settings(run: Run, given: SimpleNamespace) -> dict[str, Any]:
    """Return all that the output depends on."""
    generation = run.setup.generation
    model = run.engines.model
    return {
        "model": model.name if model.revision else model.identity,
        "sources": digest(run.first_state.prompts)[:16],
        "template": digest(generation.tokenizer.identity, generation.prompt_encoder.identity)[:16],
        **{name: getattr(given, name) for name in ("max_new_tokens", "seq_len", "temperature", "top_p", "top_k")},
        **({"seed": given.seed} if given.temperature else {}),
    }
