"""What becomes of each flag of llama-server, and of ik_llama.cpp's server.

Each key is several flags, between spaces.
"""


def _by_flag(groups: dict[str, str]) -> dict[str, str]:
    return {flag: value for flags, value in groups.items() for flag in flags.split()}


RENAMED = _by_flag(
    {
        "-hf -hfr --hf-repo": "--model",
        "--cors-origins": "--allow-origin",
        "--draft --draft-n --spec-draft-n-max": "--draft-max",
        "--spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf": "--model-draft",
    }
)
# These set a default for a field of requests.
DEFAULTS = _by_flag(
    {
        "--temp --temperature": "temperature",
        "-n --predict --n-predict": "max_tokens",
        "-s --seed": "seed",
        "--typical --typical-p": "typical_p",
        "--top-nsigma --top-n-sigma": "top_n_sigma",
        "--samplers --sampler-seq --sampling-seq": "samplers",
        **{
            flag: flag[2:].replace("-", "_")
            for flag in (
                *("--top-k", "--top-p", "--min-p", "--xtc-probability", "--xtc-threshold"),
                *("--repeat-last-n", "--repeat-penalty", "--presence-penalty"),
                *("--frequency-penalty", "--dry-multiplier", "--dry-base", "--dry-allowed-length"),
                *("--dry-penalty-last-n", "--chat-template-kwargs", "--reasoning-format"),
            )
        },
    }
)
SWITCHES = _by_flag(
    {
        "--ignore-eos": "--default ignore_eos=true",
        "--reasoning-preserve": "--default preserve_reasoning=true",
        "--no-reasoning-preserve": "--default preserve_reasoning=false",
        "--no-prefill-assistant": "--default continue_final_message=false",
        "--no-mmproj-auto": "--no-mmproj",
        "--no-ui": "--no-webui",
        "--ui": "--webui",
        "-v --verbose --log-verbose": "--log-level debug",
        "--log-disable": "--log-level error",
        "--usage": "--help",
    }
)
# What these become depends on their value.
SPECIAL = _by_flag(
    {
        "-ngl --gpu-layers --n-gpu-layers": "layers",
        "-dev --device": "device",
        "-ctk --cache-type-k -ctv --cache-type-v": "cache",
        "-np --parallel": "slots",
        "--kv-unified-per-slot": "context",
        "-rea --reasoning --reasoning-effort": "reasoning",
        "--reasoning-budget": "budget",
        "--embd-normalize": "norm",
        "-l --logit-bias": "bias",
        "--dry-sequence-breaker": "breaker",
        "-hff --hf-file": "file",
        "-hft --hf-token": "token",
    }
)
# Flags that change nothing, and why. A last = means that a value follows, and ? that one may.
IDLE = _by_flag(
    {
        "-fa? --flash-attn? -no-fa --no-flash-attn -amb= --attention-max-batch=": (
            "attention never builds its whole matrix"
        ),
        "--jinja --no-jinja --peg": "chats always use the model's Jinja template",
        "--reasoning-budget-message=": "nothing is added where a budget ends the reasoning",
        "--metrics --slots --no-slots --props": "/metrics, /slots and GET /props are always on",
        "-cb --cont-batching -nocb --no-cont-batching": "batching is always continuous",
        "-b= --batch-size= -ub= --ubatch-size=": "--window-tokens sets a step's prompt rows",
        "-tb= --threads-batch= --threads-http=": "--threads sets all compute threads",
        """--mlock --mmap --no-mmap -lm= --load-mode= -lzm= --lazy-mode= --repack -nr --no-repack
        --no-host -dio --direct-io -ndio --no-direct-io -rtr --run-time-repack -thp
        --transparent-huge-pages""": "weights are always repacked into memory at load",
        "--check-tensors -vq --validate-quants": "tensors' sizes are checked, and not their values",
        "-kvu --kv-unified -no-kvu --no-kv-unified -dt= --defrag-thold= --swa-full": (
            "all slots share one pool of pages, sized by --kv-tokens"
        ),
        "-kvo --kv-offload -nkvo --no-kv-offload --op-offload --no-op-offload": (
            "a layer's KV cache and arithmetic are on that layer's device"
        ),
        """-ctk-first= --cache-type-k-first= -ctk-last= --cache-type-k-last= -ctv-first=
        --cache-type-v-first= -ctv-last= --cache-type-v-last= -khad --k-cache-hadamard -vhad
        --v-cache-hadamard""": "--cache-type is the only setting for how keys and values are held",
        """--cache-prompt --no-cache-prompt --cache-reuse= -cram= --cache-ram= -sps=
        --slot-prompt-similarity= -ctxcp= --ctx-checkpoints= --swa-checkpoints= -cms=
        --checkpoint-min-step= --cache-idle-slots --no-cache-idle-slots --ctx-checkpoints-interval=
        --ctx-checkpoints-tolerance= -crs= --cache-ram-similarity= -cram-n-min= --cache-ram-n-min=
        """: "prefixes are always reused from the KV pool, and that never changes a reply",
        "--context-shift --no-context-shift --keep=": "a reply ends when the context is full",
        "--warmup --no-warmup -wb --warmup-batch": "the engine always runs a short warm-up",
        """-fit? --fit? -fitt= --fit-target= -fitc= --fit-ctx= --fit-margin= -mea=
        --max-extra-alloc= -wgt= --worst-graph-tokens=""": "the KV pool is sized from free memory",
        """-sm= --split-mode= -ts= --tensor-split= -mg= --main-gpu= -smgs
        --split-mode-graph-scheduling -sas --scheduler-async -smf16 --split-mode-f16 -smf32
        --split-mode-f32 -grt= --graph-reduce-type= -op= --offload-policy= -no-ooae
        --no-offload-only-active-experts""": "--device and --layer-split place the layers",
        """--numa= --prio= --poll= --prio-batch= --poll-batch= -C= --cpu-mask= -Cr= --cpu-range=
        --cpu-strict= -Cb= --cpu-mask-batch= -Crb= --cpu-range-batch= --cpu-strict-batch=""": (
            "threads are placed and woken automatically; taskset and nice apply"
        ),
        """-bs --backend-sampling -mla= --mla-use= -fmoe --fused-moe -no-fmoe --no-fused-moe -ger
        --grouped-expert-routing -no-fug --no-fused-up-gate -no-mmad --no-fused-mul-multiadd -rcache
        --rope-cache -gr --graph-reuse -no-gr --no-graph-reuse -cuda= --cuda-params= -mqkv
        --merge-qkv -muge --merge-up-gate-experts -fdn= --fused-delta-net=""": (
            "the engine chooses its own kernels"
        ),
        "-to= --timeout=": "a request has no deadline while its client reads",
        "--sse-ping-interval=": "a waiting stream gets a keep-alive about every 10 s",
        "--sleep-idle-seconds=": "a model of --models-dir is unloaded when its memory is needed",
        "--embedding --embeddings --rerank --reranking": (
            "a model's files say whether it embeds or reranks; --pooling overrides them"
        ),
        "--lora-init-without-apply": "an adapter applies only to the requests that pick it",
        "--infill": "/infill is always on",
        "--reuse-port": "each gateway has a port of its own",
        "--cors-methods= --cors-headers= --cors-credentials --no-cors-credentials": (
            "an origin in --allow-origin may use every route and header, and no cookies"
        ),
        "--ui-config= --webui-config= --ui-config-file= --webui-config-file=": (
            "the chat page keeps its settings in the browser; see --default"
        ),
        "--tags=": "a model has no tags",
        "-e --escape --no-escape": "only --dry-sequence-breaker reads \\n as a line break",
        """--log-colors? --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps -lv=
        --verbosity= --log-verbosity= --log-jsonl --no-log-jsonl --log-format= --minilog --perf
        --no-perf""": "--log-level is the log's only setting",
        """--draft-min= --draft-n-min= --draft-p-min= --spec-draft-n-min= --spec-draft-p-min=
        --draft-p-split= --spec-draft-p-split= -ps= --p-split= --spec-type= --spec-default
        --spec-autotune -mtp --multi-token-prediction -no-mtp --no-multi-token-prediction -lcs=
        --lookup-cache-static= -lcd= --lookup-cache-dynamic= --spec-ngram-mod-n-min=
        --spec-ngram-mod-n-max= --spec-ngram-mod-n-match= """
        + " ".join(
            f"--spec-ngram-{kind}{setting}="
            for kind in ("", "simple-", "map-k-", "map-k4v-")
            for setting in ("size-n", "size-m", "min-hits")
        ): "--draft-max and --model-draft set speculation",
        """-ngld= --spec-draft-ngl= --gpu-layers-draft= --n-gpu-layers-draft= -devd= -td= -tbd= -Cd=
        -Crd= -Cbd= -otd= -cmoed --spec-draft-cpu-moe --cpu-moe-draft -ncmoed= --spec-draft-ncmoe=
        -ctkd= --spec-draft-type-k= --cache-type-k-draft= -ctvd= --spec-draft-type-v=
        --cache-type-v-draft= --spec-draft-backend-sampling --no-spec-draft-backend-sampling -cd=
        --ctx-size-draft= -draft= --draft-params= """
        + " ".join(
            f"--spec-draft-{setting}= --{setting}-draft="
            for setting in (
                *("device", "threads", "threads-batch", "override-tensor", "n-cpu-moe"),
                *("cpu-mask", "cpu-range", "cpu-strict", "prio", "poll"),
                *("cpu-mask-batch", "cpu-strict-batch", "prio-batch", "poll-batch"),
            )
        ): "a draft model has no settings of its own",
        """--mmproj-offload --no-mmproj-offload -mmdev= --mmproj-device= --mtmd-batch-max-tokens=
        --mtmd-kq-type=""": "the image encoder runs beside the first stage",
        "--mirostat-lr= --mirostat-ent= --dynatemp-exp= --adaptive-decay= --adaptive-updt-w-cur": (
            "it tunes a sampler that Bellpull does not have"
        ),
        """--prefill-assistant --no-skip-chat-parsing --no-ui-mcp-proxy --no-webui-mcp-proxy -no-ag
        --no-agent --models-autoload --penalize-nl""": "that is how it already is",
    }
)
# Features that Bellpull lacks, and what to do instead.
REFUSED = _by_flag(
    {
        "--lora-scaled": "give --lora, and let requests send the scale in their `lora` field",
        "--control-vector --control-vector-scaled --control-vector-layer-range": (
            "Bellpull has no control vectors; leave it out"
        ),
        "--spm-infill": "the order of prefix and suffix follows from the model's markers",
        """--gpt-oss-20b-default --gpt-oss-120b-default --vision-gemma-4b-default
        --vision-gemma-12b-default --embd-gemma-default --fim-qwen-1.5b-default
        --fim-qwen-3b-default --fim-qwen-7b-default --fim-qwen-7b-spec --fim-qwen-14b-spec
        --fim-qwen-30b-default""": "Bellpull has no presets; name the model with -m",
        "--ssl-key-file --ssl-cert-file --api-prefix --path": "put a reverse proxy in front",
        "-mmu --mmproj-url": "download the file and give it to --mmproj",
        "--media-path": "a request cannot name local files; send images as data URLs",
        "--video-fps --video-timestamp-interval --video-ffmpeg-dir": (
            "Bellpull takes no video; send its frames as images"
        ),
        "--chat-template": "give a Jinja file with --chat-template-file",
        "--skip-chat-parsing --reasoning-tokens": (
            "a chat's markup is always found from its template; see --reasoning-format"
        ),
        "-sp --special": "special tokens have no text; ask /completion to `return_tokens`",
        """--grammar --grammar-file -j --json-schema -jf --json-schema-file -r --reverse-prompt -spf
        --system-prompt-file""": "send it with each request",
        """--mirostat --dynatemp-range --adaptive-target --tfs --cfg-scale --cfg-negative-prompt
        --cfg-negative-prompt-file""": "use --min-p, --top-n-sigma or --typical",
        """--banned-string-file --banned-n --allowlist-unicode-rule --allowlist-pieces
        --allowlist-keyword --allowlist-keyword-delay""": "use --logit-bias, or send a grammar",
        """--rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx
        --yarn-ext-factor --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast --override-kv -ser
        --smart-expert-reduction""": "change it in the model's config.json",
        "-ot --override-tensor -ncmoe --n-cpu-moe": "use --moe-cache-mib",
        "-ncffn --n-cpu-ffn": "put whole layers on the CPU, with --device and --layer-split",
        "--rpc": "run `bellpull stage` on the other machine, and give --device cpu,remote here",
        "--models-preset": "give each model a table in --config, [models.NAME]",
        "--no-models-autoload": "a model of --models-dir always loads when it is first used",
        "-mu --model-url -dr --docker-repo": "download the file, and give it to -m",
        """--tools --tools-runtime --mcp-servers-config --mcp-servers-json -ag --agent
        --ui-mcp-proxy --webui-mcp-proxy""": "Bellpull runs no tools; run them in the client",
        "--spec-synth-len --spec-synth-rates --spec-replace": (
            "a draft counts only if it is the model's own token; leave it out"
        ),
        "--slot-save-path": "slots own no memory, so there is none to save",
        "--log-file -ld --logdir": "redirect the standard error stream",
        "--log-prompts-dir --sql-save-file --sqlite-zstd-ext-file": (
            "prompts are never written down; log them in a proxy"
        ),
        "--send-done": "streams end in [DONE] on the /v1 routes; use those",
        "-cl --cache-list": "use `bellpull list`",
        "--list-devices --dry-run": "`bellpull inspect MODEL` shows where a model would go",
        "--completion-bash": "use `bellpull --install-completion`",
    }
)
# The value at which a refused flag asks for nothing, as launchers pass it.
OFF_AT = _by_flag(
    {
        """--mirostat --dynatemp-range --rope-freq-base --yarn-orig-ctx -ncmoe --n-cpu-moe -ncffn
        --n-cpu-ffn""": "0",
        "--tfs --cfg-scale": "1",
        "--adaptive-target --yarn-ext-factor": "-1",
    }
)
