"""The requests in progress. It hands their prompts to the failover, and its events to them."""

import asyncio

from bellpull.gateway.attempts.state import Accepted, Event, Finished, Submission, Tokens
from bellpull.gateway.errors import ApiError, as_api_error
from bellpull.gateway.failover import Failover
from bellpull.gateway.fleet import FleetStatus
from bellpull.gateway.limits.budget import Budget, Charge
from bellpull.gateway.limits.ledger import Ledger
from bellpull.gateway.observability.metrics import GatewayMetrics
from bellpull.gateway.pooling import PoolingTable
from bellpull.gateway.request import GenerationRequest, Origin, RequestState


class RequestTable:
    def __init__(
        self,
        failover: Failover,
        fleet: FleetStatus,
        ledger: Ledger,
        budget: Budget,
        metrics: GatewayMetrics,
    ) -> None:
        self._failover = failover
        self._fleet = fleet
        self._ledger = ledger
        self._budget = budget
        self._metrics = metrics
        self._now = asyncio.get_running_loop().time
        self._states: dict[Submission, RequestState] = {}
        self.pooling = PoolingTable(failover, fleet)

    def start(self, generation: GenerationRequest, origin: Origin, choice: int = 0) -> RequestState:
        """A first `choice` above 0 makes a spare, to which the same seed gives another text."""
        client, is_spare = origin.client, choice > 0
        state = RequestState(generation, origin, Charge(self._budget, client.owner))
        state.times_first_token = not is_spare
        weights = self._choose_weights(generation) if state.unfinished > 1 else ""
        for index, prompt in enumerate(generation.prompts):
            submit = origin.submit(
                *(self._failover.id, generation.target, index),
                prompt=prompt,
                page_hashes=generation.page_hashes[index],
                max_tokens=generation.token_limit(prompt),
                sampling=generation.sampling,
                spare=is_spare,
                images=generation.tiles,
                weights=weights,
            )
            is_open_ended = len(prompt) + submit.max_tokens == generation.longest
            submission = Submission(submit, origin.trace, is_open_ended, generation.pixels)
            state.submissions.append(submission)
            self._states[submission] = state
            position = 1 if generation.scores_prompt else len(prompt)
            self._failover.start(submission, range(choice, choice + generation.choices), position)
        return state

    def _choose_weights(self, generation: GenerationRequest) -> str:
        room = max(len(prompt) + generation.token_limit(prompt) for prompt in generation.prompts)
        return self._fleet.choose_weights(generation.target, room, sum(generation.prompts[0][:64]))

    def deliver_events(self) -> None:
        events, now = self._failover.events, self._now()
        while events:
            event = events.popleft()
            if state := self._states.get(event.submission):
                try:
                    self._deliver(state, event, now)
                except Exception as error:  # the event is not repeated, so the reply cannot go on
                    self.fail(state, as_api_error(error))
            else:
                self.pooling.deliver(event)

    def _deliver(self, state: RequestState, event: Event, now: float) -> None:
        if isinstance(event, Tokens):
            self._deliver_tokens(state, event, now)
        elif isinstance(event, Accepted):
            state.accepted_prompts += 1
            state.wake()
        elif isinstance(event, Finished):
            state.on_finished(event)
            if not state.unfinished:
                self._remove(state)
        else:
            self.fail(state, event.error)

    def _deliver_tokens(self, state: RequestState, event: Tokens, now: float) -> None:
        if state.on_tokens(event, now):
            self._failover.stop(event.sequence)
        generated, client = len(event.tokens) - event.in_prompt, state.origin.client
        if generated > 0 and client.tokens_per_minute:
            self._ledger.spend(client.tenant, generated)
        if generated > 0 and state.times_first_token:
            state.times_first_token = False
            self._metrics.first_token.observe(now - state.origin.arrived)

    def _remove(self, state: RequestState) -> None:
        for submission in state.submissions:
            self._failover.abandon(submission)
            self._states.pop(submission, None)

    def fail(self, state: RequestState, error: ApiError) -> None:
        self._remove(state)
        state.error = state.error or error
        state.wake()

    def fail_all(self, error: ApiError) -> None:
        for state in list(self._states.values()):
            self.fail(state, error)
        self.pooling.fail_all(error)

    def close(self, state: RequestState) -> None:
        self._remove(state)
        state.charge.release()
        state.error = None  # its traceback holds the state, and so the prompt, in a cycle
