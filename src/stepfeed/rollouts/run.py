"""`Run`: the checked arguments of `Rollouts`, and the parts that are made from them."""

import math
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

from stepfeed.checks import check_amount, check_choice, check_flag, check_int
from stepfeed.config import schedules
from stepfeed.encode.chat.prompts import PromptEncoder
from stepfeed.encode.images.encoder import load_processor
from stepfeed.encode.options import EncodingOptions
from stepfeed.encode.tokenizer.loading import find_response_template, load_tokenizer
from stepfeed.encode.tokenizer.matching import find_mismatch
from stepfeed.engines.generation import Sampling
from stepfeed.engines.launch import Launch
from stepfeed.engines.model import Model
from stepfeed.engines.server import Connection, base_urls
from stepfeed.errors import ConfigError, StateMismatchError, printable
from stepfeed.pipeline.pipeline import EncodingInfo
from stepfeed.rollouts import arguments
from stepfeed.rollouts.connectors import EngineSettings
from stepfeed.rollouts.generating import GenerationSettings
from stepfeed.rollouts.groups import EpisodeTask
from stepfeed.rollouts.journal import Journal, JournalEntry
from stepfeed.rollouts.producer import ProducerSettings
from stepfeed.rollouts.prompts import PromptOptions, Prompts
from stepfeed.rollouts.scheduler import PromptPosition, SchedulingRules
from stepfeed.rollouts.state import RolloutsState
from stepfeed.rollouts.weights.broadcast import Broadcast
from stepfeed.rollouts.weights.checkpoint import Checkpoint
from stepfeed.rollouts.weights.proof import fixed_tokens
from stepfeed.rollouts.weights.sglang_channel import pin_nccl_settings
from stepfeed.rollouts.weights.transports import Transport
from stepfeed.sources.source import named_sources


class Run(NamedTuple):
    """All of a run that stays the same from step to step."""

    setup: ProducerSettings
    first_state: RolloutsState
    epochs: float
    encoding: EncodingInfo
    journal: Journal
    keep_steps: int | None
    engines: EngineSettings
    transport: Transport
    checkpoint: Checkpoint | None  # None for the embedded engine
    proof_tokens: list[int]  # empty if publishing is not proved
    max_logprob_gap: float | None

    @property
    def is_reproducible(self) -> bool:
        return bool(self.setup.generation.cohort_size)

    @staticmethod
    def of(given: SimpleNamespace) -> "Run":
        """Check the arguments of `Rollouts`, which are the attributes of `given`."""
        is_mixture = schedules.weights(named_sources(given.sources)) is not None
        epochs, last_step = schedules.run_length(given.epochs, given.max_steps, is_mixture)
        group_size = check_int("group_size", given.group_size, 1)
        rules = _scheduling_rules(given, last_step)
        function_names = arguments.check_functions(given.reward, given.play, given.group_filter)
        task = _task(given)
        journal = Journal(arguments.check_run_dir(given.run_dir) / "journal")
        keep_steps = None if given.keep_steps is None else check_int("keep_steps", given.keep_steps, 1)
        prompts = _prompts(given, epochs)
        engines = _engines(given)
        transport = arguments.make_transport(given.transport, engines.are_embedded, rules.max_staleness)
        transport.folder = journal.folder.parent / "weights"
        if engines.launch and engines.launch.backend == "sglang" and isinstance(transport, Broadcast):
            pin_nccl_settings()
        generation, encoding = _generation(given, engines.model, prompts)

        packing = check_choice("packing", given.packing, ("whole", "none"))
        options = {"group_size": group_size, "packing": packing, "escape_special_tokens": given.escape_special_tokens}
        options |= function_names | ({"reproducible": True} if generation.cohort_size else {})
        state = RolloutsState.first(prompts, generation, rules, options)
        most_rejections = max(64, 8 * rules.groups_per_step) if given.max_rejections is None else given.max_rejections
        limits = group_size, check_int("max_rejections", most_rejections, 1)
        setup = ProducerSettings(
            prompts, generation, task, rules, *limits, packing, given.seed, state.settings_digest()
        )

        max_gap = None if given.max_logprob_gap is None else check_amount("max_logprob_gap", given.max_logprob_gap)
        is_proved = check_flag("prove_weights", given.prove_weights) and not engines.are_embedded
        tokens = fixed_tokens(generation.tokenizer, generation.vocabulary, generation.seq_len) if is_proved else []
        checkpoint = None if engines.are_embedded else Checkpoint(engines.model)
        return Run(setup, state, epochs, encoding, journal, keep_steps, engines, transport, checkpoint, tokens, max_gap)

    def with_prompts_reread(self) -> "Run":
        """Return the run with the state of its prompts, which have changed to other commits on the Hub."""
        state = self.first_state.with_prompts(self.setup.prompts)
        return self._replace(first_state=state, setup=self.setup._replace(settings_digest=state.settings_digest()))

    def steps_ahead(self, position: PromptPosition, last_id: str | None) -> list[JournalEntry]:
        """Return the next steps of a reproducible run that older weights have sampled. Raise if one is missing."""
        rules = self.setup.rules
        count = int(min(rules.max_staleness, rules.max_steps - position.step)) if position.step else 0
        entries = self.journal.steps_ahead(position.step, last_id, self.setup.settings_digest, count)
        end = entries[-1].after if entries else position
        if len(entries) < count and (self.epochs == math.inf or self.setup.prompts.at(end.next) is not None):
            raise StateMismatchError(
                f"Step {end.step} of a reproducible run was sampled by older weights than the saved ones, and the "
                f"journal {printable(str(self.journal.folder))} does not have it. Use the run's own run_dir, with a "
                "keep_steps that reaches back to the state. Or resume with amend=True, which samples it anew."
            )
        return entries


def _scheduling_rules(given: SimpleNamespace, last_step: float) -> SchedulingRules:
    return SchedulingRules(
        check_int("groups_per_step", given.groups_per_step, 1),
        check_int("max_staleness", given.max_staleness, 0),
        max(check_int("concurrency", given.concurrency, 1) // given.group_size, 1),
        check_int("refill", given.refill, 0),
        check_choice("stragglers", given.stragglers, ("wait", "restart")) == "wait",
        last_step,
    )


def _task(given: SimpleNamespace) -> EpisodeTask:
    if check_int("min_group_size", given.min_group_size, 1) > given.group_size:
        raise ConfigError("min_group_size cannot be above group_size.")
    timeouts = (check_amount(name, getattr(given, name)) for name in ("reward_timeout", "episode_timeout"))
    return EpisodeTask(given.reward, given.play, given.group_filter, given.min_group_size, *timeouts)


def _prompts(given: SimpleNamespace, epochs: float) -> Prompts:
    options = PromptOptions(
        seed=check_int("seed", given.seed),
        shuffle=check_flag("shuffle", given.shuffle),
        epochs=epochs,
        skips_bad_records=check_choice("on_bad_record", given.on_bad_record, ("raise", "skip")) == "skip",
        cache_dir=given.cache_dir,
    )
    return Prompts(given.sources, options)


def _engines(given: SimpleNamespace) -> EngineSettings:
    retries = check_int("retries", given.retries, 0)
    connection = Connection.of(given.timeout, given.api_key, given.keepalive, given.admin_key)
    launch = given.launch if given.launch is None or isinstance(given.launch, Launch) else Launch(given.launch)
    urls = list(base_urls(given.urls))
    return EngineSettings(Model.of(given.model), urls, launch, given.served_name, connection, retries, given.device)


def _generation(given: SimpleNamespace, policy: Model, prompts: Prompts) -> tuple[GenerationSettings, EncodingInfo]:
    options = EncodingOptions(
        escape_special_tokens=given.escape_special_tokens,
        chat_template=given.chat_template,
        template_args=given.template_args,
        train_on="all",
        processor=None if given.processor is None else load_processor(given.processor),
        image_root=given.image_root,
        allow_images_from=given.allow_images_from,
        max_image_pixels=given.max_image_pixels,
    )
    given_tokenizer = options.tokenizer_argument(given.tokenizer)
    if given_tokenizer is None:
        given_tokenizer = policy.name
    tokenizer = load_tokenizer(given_tokenizer, None, prompts.pipeline.cache.folder)
    if mismatch := find_mismatch(tokenizer, given_tokenizer, policy.name, prompts.pipeline.cache.folder):
        raise ConfigError(f"The tokenizer is not the policy's. {mismatch}")
    sampling = Sampling(
        check_amount("temperature", given.temperature),
        arguments.check_top_p(given.top_p),
        None if given.top_k is None else check_int("top_k", given.top_k, 1),
        check_amount("frequency_penalty", given.frequency_penalty),
        check_int("min_new_tokens", given.min_new_tokens, 0),
        arguments.stop_ids(given.stop_token_ids, check_flag("ignore_eos", given.ignore_eos), policy, tokenizer),
        arguments.stop_texts(given.stop),
        given.ignore_eos,
    )
    prompter = PromptEncoder(options, tokenizer, partial(find_response_template, given_tokenizer))
    if check_flag("routed_experts", given.routed_experts) and not policy.experts_per_token:
        raise ConfigError(f"routed_experts needs a mixture of experts, and {printable(policy.name)} is none.")
    generation = GenerationSettings(
        tokenizer,
        prompter,
        sampling,
        check_int("max_new_tokens", given.max_new_tokens, 1),
        check_int("seq_len", given.seq_len, 2),
        given.routed_experts,
        policy.vocabulary,
        cohort_size=given.group_size if check_flag("reproducible", given.reproducible) else 0,
    )
    template_args = given.template_args or {}
    return generation, EncodingInfo(given_tokenizer, tokenizer, prompter.templates, options.processor, template_args)
