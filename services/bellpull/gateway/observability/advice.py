"""What to change, for each cause of lost time."""

from bellpull.telemetry.stalls import Cause

_MORE_CPU = "fewer --threads, or cores that nothing else uses"
_LARGER_POOL = "a larger --kv-tokens"
_THAWING = "see whether it was stopped or swapped out, or whether its network drops packets"

ADVICE: dict[str, str] = {
    Cause.PROMPT: "a smaller --window-tokens, or another engine",
    Cause.IMAGE: "smaller images, or another engine",
    Cause.GRAMMAR: "a simpler schema, or a core that no stage uses",
    Cause.QUEUE: "a larger --batch, another engine, or more sequences for the key",
    Cause.MODEL_LOAD: "name the model with -m; or more memory, or a higher --models-max",
    Cause.RATE_LIMIT: "more tokens-per-minute for the key",
    Cause.FULL_POOL: _LARGER_POOL,
    Cause.PREEMPTION: _LARGER_POOL,
    Cause.EXPERT_MISSES: "more memory, or a larger --moe-cache-mib",
    Cause.STARVED_CPU: _MORE_CPU,
    Cause.LATE_DOORBELL: _MORE_CPU,
    Cause.SLOW_STAGE: "check memory bandwidth and clock speed; a more even --layer-split",
    Cause.UNEVEN_GROUPS: "--regroup, --slot-policy spread, or fewer --batch-groups",
    Cause.HANDOFF: "fewer stages, or a faster bus between their devices",
    Cause.SLOW_LINK: "a faster network, or NATS closer to the stages",
    Cause.PAGE_STORE: "check the disk, or JetStream",
    Cause.BUS: "check NATS and the network, and that every service gets enough CPU",
    Cause.SLOW_READER: "check the client, and any proxies",
    Cause.RECOVERY: "mend what lost the attempt; with --cache-dir, less is computed again",
    Cause.ENGINE_DOWN: "start the engine, and see in its log why it went; a second one takes over",
    Cause.ENGINE_FROZEN: f"restart the engine; {_THAWING}",
    Cause.ENGINE_HUNG: "see in the engine's log which part hangs; check its GPU or its disk",
    Cause.STAGE_LOST: "start the stage, and see in its log why it went; a spare one takes over",
    Cause.ALLOCATOR_DOWN: "start the allocator, and see in its log why it went",
    Cause.ALLOCATOR_FROZEN: f"restart the allocator; {_THAWING}",
    Cause.GATEWAY_FROZEN: "see whether the gateway was stopped or swapped out",
    Cause.CUT_OFF: "check the network between that service and NATS",
    Cause.NATS_DOWN: "check NATS, and the network between it and the gateway; run it as a cluster",
    Cause.UNEXPLAINED: "open the trace, and see whether the engine's process gets enough CPU",
}
