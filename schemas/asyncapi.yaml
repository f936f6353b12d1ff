asyncapi: 3.0.0
info:
  title: Bellpull's bus
  version: '7'
defaultContentType: application/msgpack
channels:
  allocator:
    address: bellpull.allocator
    messages:
      Submit:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/Submit'
      Snapshot:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/Snapshot'
      Refusal:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/Refusal'
  fromGateways:
    address: bellpull.gateways
    messages:
      Heartbeat:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/Heartbeat'
      Cancel:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/Cancel'
  status:
    address: bellpull.status
    messages:
      EngineStatus:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/EngineStatus'
  hosts:
    address: bellpull.hosts
    messages:
      HostStatus:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/HostStatus'
  host:
    address: bellpull.host.{id}
    messages:
      LoadRequest:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/LoadRequest'
      UnloadRequest:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/UnloadRequest'
    parameters:
      id:
        description: The host's id.
  machine:
    address: bellpull.machine.{id}
    messages:
      CoreClaim:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/CoreClaim'
    parameters:
      id:
        description: The machine's id.
  cards:
    address: bellpull.cards.{id}
    messages:
      CardPiece:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/CardPiece'
    parameters:
      id:
        description: The cards's id.
  presence:
    address: bellpull.presence
    messages:
      Presence:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/Presence'
  ping:
    address: bellpull.ping.{id}
    messages:
      Ping:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/Ping'
    parameters:
      id:
        description: The ping's id.
  logs:
    address: bellpull.log
    messages:
      LogChanges:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/LogChanges'
  log:
    address: bellpull.log.{id}
    messages:
      LogRequest:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/LogRequest'
      LogChanges:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/LogChanges'
    parameters:
      id:
        description: The log's id.
  usage:
    address: bellpull.usage
    messages:
      Usage:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/Usage'
  engine:
    address: bellpull.engine.{id}
    messages:
      Placement:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/Placement'
      Probe:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/Probe'
      Resync:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/Resync'
      TilePixels:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/TilePixels'
      CardRequest:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/CardRequest'
      ReportRequest:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/ReportRequest'
    parameters:
      id:
        description: The engine's id.
  stages:
    address: bellpull.stages
    messages:
      StageOffer:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/StageOffer'
  stage:
    address: bellpull.stage.{id}
    messages:
      Assignment:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/Assignment'
      Release:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/Release'
      OfferRefusal:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/OfferRefusal'
      StageStatus:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/StageStatus'
      Handoff:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/Handoff'
      StageMasks:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/StageMasks'
    parameters:
      id:
        description: The stage's id.
  gateway:
    address: bellpull.gateway.{id}
    messages:
      QueueNews:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/QueueNews'
      Rejected:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/Rejected'
      Frame:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/Frame'
      TileRequest:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/TileRequest'
      ModelCard:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/ModelCard'
      Report:
        payload:
          type: array
          items:
          - const: 7
          - $ref: '#/components/schemas/Report'
    parameters:
      id:
        description: The gateway's id.
components:
  schemas:
    Submit:
      title: Submit
      description: Sequences of one prompt that need slots.
      type: object
      properties:
        type:
          enum:
          - Submit
        gateway:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        request:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        model:
          type: string
        token_ids:
          type: string
        tenant:
          type: string
        prompt:
          type: array
          items:
            type: integer
            minimum: 0
            exclusiveMaximum: 2147483648
        page_hashes:
          type: array
          items:
            type: integer
        max_tokens:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
        sampling:
          $ref: '#/components/schemas/Sampling'
        attempts:
          type: array
          items:
            $ref: '#/components/schemas/Attempt'
        admitted:
          type: boolean
          default: false
        spare:
          type: boolean
          default: false
        images:
          type: array
          items:
            $ref: '#/components/schemas/Tile'
          default: []
        resumed:
          type: boolean
          default: false
        prompt_index:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
          default: 0
        owner:
          type: string
          default: ''
        most_slots:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
          default: 0
        room:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
          default: 0
        weights:
          type: string
          default: ''
        fingerprint:
          anyOf:
          - type: string
          - type: 'null'
          default: null
        fingerprint_wait_s:
          anyOf:
          - type: number
          - type: 'null'
          default: null
        adapters:
          type: array
          items:
            $ref: '#/components/schemas/AdapterUse'
          default: []
        texts:
          type: array
          items:
            $ref: '#/components/schemas/Text'
          default: []
      required:
      - type
      - gateway
      - request
      - model
      - token_ids
      - tenant
      - prompt
      - page_hashes
      - max_tokens
      - sampling
      - attempts
    Sampling:
      title: Sampling
      description: How tokens are sampled.
      type: object
      properties:
        seed:
          type: integer
          minimum: 0
          default: 0
        temperature:
          type: number
          minimum: 0
          maximum: 1000000.0
          default: 1.0
        top_k:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
          default: 0
        top_p:
          type: number
          minimum: 0
          maximum: 1
          default: 1.0
        min_p:
          type: number
          minimum: 0
          maximum: 1
          default: 0.0
        repeat_penalty:
          type: number
          exclusiveMinimum: 0
          maximum: 1000000.0
          default: 1.0
        repeat_last_n:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
          default: 64
        frequency_penalty:
          type: number
          minimum: -1000000.0
          maximum: 1000000.0
          default: 0.0
        presence_penalty:
          type: number
          minimum: -1000000.0
          maximum: 1000000.0
          default: 0.0
        logit_bias:
          type: array
          items:
            type: array
            minItems: 2
            maxItems: 2
            prefixItems:
            - type: integer
              minimum: 0
              exclusiveMaximum: 2147483648
            - type: number
              minimum: -1000000000.0
              maximum: 1000000000.0
            items: false
          default: []
        logprobs:
          anyOf:
          - type: integer
            minimum: 0
            maximum: 100
          - type: 'null'
          default: null
        ignore_eos:
          type: boolean
          default: false
        typical_p:
          type: number
          minimum: 0
          maximum: 1
          default: 1.0
        top_n_sigma:
          type: number
          minimum: 0
          maximum: 1000000.0
          default: 0.0
        xtc_probability:
          type: number
          minimum: 0
          maximum: 1
          default: 0.0
        xtc_threshold:
          type: number
          minimum: 0
          maximum: 1
          default: 0.1
        dry_multiplier:
          type: number
          minimum: 0
          maximum: 1000000.0
          default: 0.0
        dry_base:
          type: number
          minimum: 1
          maximum: 1000000.0
          default: 1.75
        dry_allowed_length:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
          default: 2
        dry_last_n:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
          default: 2147483647
        dry_breakers:
          type: array
          items:
            $ref: '#/components/schemas/Breakers'
          default: []
        order:
          anyOf:
          - type: array
            items:
              enum:
              - dry
              - min_p
              - penalties
              - temperature
              - top_k
              - top_n_sigma
              - top_p
              - typical_p
              - xtc
          - type: 'null'
          default: null
        grammar:
          type: string
          default: ''
        stop_tokens:
          type: array
          items:
            type: integer
            minimum: 0
            exclusiveMaximum: 2147483648
          default: []
        min_tokens:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
          default: 0
        bad_words:
          type: array
          items:
            type: array
            items:
              type: integer
              minimum: 0
              exclusiveMaximum: 2147483648
            minItems: 1
          default: []
        reasoning:
          anyOf:
          - $ref: '#/components/schemas/ReasoningBudget'
          - type: 'null'
          default: null
      required: []
    Breakers:
      title: Breakers
      description: 'DRY''s sequence breakers as runs of tokens: any of the heads,
        then any of the tails.'
      type: array
      prefixItems:
      - type: array
        items:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
      - type: array
        items:
          type: array
          items:
            type: integer
            minimum: 0
            exclusiveMaximum: 2147483648
      minItems: 2
    ReasoningBudget:
      title: ReasoningBudget
      description: Once a reply has had so many tokens of reasoning, the next one
        is the closer.
      type: array
      prefixItems:
      - type: integer
        minimum: 0
        exclusiveMaximum: 2147483648
      - type: array
        items:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
      - type: integer
        minimum: 0
        exclusiveMaximum: 2147483648
      - type: boolean
      - type: boolean
      minItems: 5
    Attempt:
      title: Attempt
      description: One try at a sequence. A gateway numbers all its attempts upwards
        from one counter.
      type: object
      properties:
        id:
          type: integer
        choice:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
        generated:
          type: array
          items:
            type: integer
            minimum: 0
            exclusiveMaximum: 2147483648
        position:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
      required:
      - id
      - choice
      - generated
      - position
    Tile:
      title: Tile
      description: An image or a part of one. It stands for consecutive tokens of
        the prompt, row by row.
      type: object
      properties:
        position:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
        digest:
          type: string
          contentEncoding: base64
        height:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
        width:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
      required:
      - position
      - digest
      - height
      - width
    AdapterUse:
      title: AdapterUse
      description: A LoRA adapter that a sequence runs with.
      type: array
      prefixItems:
      - type: string
      - type: number
        minimum: -1000.0
        maximum: 1000.0
        default: 1.0
      minItems: 1
    Text:
      title: Text
      description: A run of a prompt's tokens that gets a vector of its own.
      type: array
      prefixItems:
      - type: integer
        minimum: 1
        exclusiveMaximum: 2147483648
      - type: integer
        minimum: 0
        exclusiveMaximum: 2147483648
        default: 0
      minItems: 1
    Snapshot:
      title: Snapshot
      description: An engine's slots, and the changes to its cached pages since snapshot
        `serial` - 1.
      type: object
      properties:
        type:
          enum:
          - Snapshot
        status:
          $ref: '#/components/schemas/EngineStatus'
        serial:
          type: integer
        slots:
          type: array
          items:
            $ref: '#/components/schemas/Slot'
        added:
          type: array
          items:
            type: integer
          default: []
        removed:
          type: array
          items:
            type: integer
          default: []
        reset:
          type: boolean
          default: false
        prompt_token_s:
          type: number
          default: 0.0
        free_in_s:
          type: number
          default: 0.0
        rows:
          type: integer
          default: 0
        free_tokens:
          type: integer
          default: 0
        probe:
          anyOf:
          - $ref: '#/components/schemas/Probe'
          - type: 'null'
          default: null
      required:
      - type
      - status
      - serial
      - slots
    EngineStatus:
      title: EngineStatus
      description: What an engine serves. Repeated every tick.
      type: object
      properties:
        type:
          enum:
          - EngineStatus
        engine:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        model:
          type: string
        card:
          type: string
        token_ids:
          type: string
        fingerprint:
          type: string
        context:
          type: integer
        kv_tokens:
          type: integer
        slots:
          type: integer
          minimum: 1
        groups:
          type: integer
          minimum: 1
        stages:
          type: integer
        draining:
          type: boolean
          default: false
        started:
          type: number
          default: 0.0
        halted:
          type: boolean
          default: false
        waits_for:
          type: string
          default: ''
        adapters:
          type: object
          additionalProperties:
            type: string
          default: {}
      required:
      - type
      - engine
      - model
      - card
      - token_ids
      - fingerprint
      - context
      - kv_tokens
      - slots
      - groups
      - stages
    Slot:
      title: Slot
      description: A slot as the allocator needs to know it.
      type: array
      prefixItems:
      - type: boolean
        default: false
      - type: integer
        default: 0
      - type: integer
        default: 0
      - type: boolean
        default: false
      - type: integer
        default: 0
      - type: integer
        default: 0
      - type: integer
        default: 0
      - type: integer
        default: -1
      - type: integer
        default: 0
      minItems: 0
    Probe:
      title: Probe
      description: Asks an engine for a snapshot. An earlier placement that the snapshot
        lacks was lost.
      type: object
      properties:
        type:
          enum:
          - Probe
        allocator:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        tick:
          type: integer
      required:
      - type
      - allocator
      - tick
    Refusal:
      title: Refusal
      description: A placement that was stale, handed back.
      type: object
      properties:
        type:
          enum:
          - Refusal
        engine:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        placement:
          $ref: '#/components/schemas/Placement'
      required:
      - type
      - engine
      - placement
    Placement:
      title: Placement
      description: 'The allocator''s choice: one booking for each of the attempts.'
      type: object
      properties:
        type:
          enum:
          - Placement
        submit:
          $ref: '#/components/schemas/Submit'
        bookings:
          type: array
          items:
            $ref: '#/components/schemas/Booking'
      required:
      - type
      - submit
      - bookings
    Booking:
      title: Booking
      description: A slot, and how often the allocator believes it has been used.
      type: array
      prefixItems:
      - type: integer
        minimum: 0
        exclusiveMaximum: 2147483648
      - type: integer
      - type: boolean
        default: false
      minItems: 2
    Heartbeat:
      title: Heartbeat
      description: A gateway is running. Repeated every tick.
      type: object
      properties:
        type:
          enum:
          - Heartbeat
        gateway:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
      required:
      - type
      - gateway
    Cancel:
      title: Cancel
      description: Gives attempts up. It is sent again for any that is still reported.
      type: object
      properties:
        type:
          enum:
          - Cancel
        gateway:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        attempts:
          type: array
          items:
            type: integer
      required:
      - type
      - gateway
      - attempts
    HostStatus:
      title: HostStatus
      description: Repeated every tick, and sent at once when a model's state changes.
      type: object
      properties:
        type:
          enum:
          - HostStatus
        host:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        offers:
          type: array
          items:
            $ref: '#/components/schemas/Offer'
        is_starting:
          type: boolean
          default: false
        waits_for:
          type: string
          default: ''
        error:
          type: string
          default: ''
        free_bytes:
          type: integer
          default: 0
      required:
      - type
      - host
      - offers
    Offer:
      title: Offer
      description: One of a host's models.
      type: object
      properties:
        name:
          type: string
        state:
          enum:
          - failed
          - loaded
          - loading
          - unloaded
          - unloading
          - waiting
        is_pinned:
          type: boolean
        facts:
          anyOf:
          - $ref: '#/components/schemas/ModelFacts'
          - type: 'null'
          default: null
        adapters:
          type: array
          items:
            type: string
          default: []
        is_too_large:
          type: boolean
          default: false
        memory_bytes:
          type: integer
          default: 0
        gpu_bytes:
          type: integer
          default: 0
        loads:
          type: integer
          default: 0
        unloads:
          type: integer
          default: 0
      required:
      - name
      - state
      - is_pinned
    ModelFacts:
      title: ModelFacts
      description: What a model's headers show.
      type: object
      properties:
        task:
          enum:
          - embed
          - generate
          - rerank
        family:
          type: string
        format:
          type: string
        type:
          type: string
        parameters:
          type: integer
        file_bytes:
          type: integer
        context:
          type: integer
        width:
          type: integer
        modified:
          type: integer
        takes_images:
          type: boolean
          default: false
        can_infill:
          type: boolean
          default: false
        can_reason:
          type: boolean
          default: false
      required:
      - task
      - family
      - format
      - type
      - parameters
      - file_bytes
      - context
      - width
      - modified
    LoadRequest:
      title: LoadRequest
      description: Somebody waits for this model. Repeated every tick for as long
        as that lasts.
      type: object
      properties:
        type:
          enum:
          - LoadRequest
        model:
          type: string
      required:
      - type
      - model
    UnloadRequest:
      title: UnloadRequest
      description: Asks for a model to be unloaded, once it has finished the requests
        that it has.
      type: object
      properties:
        type:
          enum:
          - UnloadRequest
        model:
          type: string
      required:
      - type
      - model
    CoreClaim:
      title: CoreClaim
      description: The cores that an engine wants. Sent when that changes, and every
        tick while it has work.
      type: object
      properties:
        type:
          enum:
          - CoreClaim
        engine:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        cores:
          type: array
          items:
            type: integer
            minimum: 0
            exclusiveMaximum: 2147483648
        threads:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
        is_fixed:
          type: boolean
          default: false
      required:
      - type
      - engine
      - cores
      - threads
    CardPiece:
      title: CardPiece
      description: Joined in order, the pieces are a ModelCard as it would travel
        on the gateway's subject.
      type: object
      properties:
        type:
          enum:
          - CardPiece
        digest:
          type: string
        index:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
        count:
          type: integer
          minimum: 1
          maximum: 65536
        data:
          type: string
          contentEncoding: base64
      required:
      - type
      - digest
      - index
      - count
      - data
    Presence:
      title: Presence
      description: A service is running. Repeated every tick, and sent at once when
        its state changes.
      type: object
      properties:
        type:
          enum:
          - Presence
        id:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        kind:
          enum:
          - allocator
          - engine
          - gateway
          - host
          - stage
        model:
          type: string
        machine:
          type: string
        pid:
          type: integer
        ticks:
          type: integer
        condition:
          $ref: '#/components/schemas/Condition'
      required:
      - type
      - id
      - kind
      - model
      - machine
      - pid
      - ticks
      - condition
    Condition:
      title: Condition
      description: How a service says that it is.
      type: object
      properties:
        state:
          enum:
          - draining
          - failed
          - hung
          - lacks_stage
          - starting
          - stopped
          - unloaded
          - up
          default: up
        detail:
          type: string
          default: ''
        lost_stage:
          type: string
          default: ''
        queued:
          type: integer
          default: 0
      required: []
    Ping:
      title: Ping
      description: Needs no answer. NATS itself answers it if the service has no connection
        any more.
      type: object
      properties:
        type:
          enum:
          - Ping
      required:
      - type
    LogChanges:
      title: LogChanges
      description: 'Changes to a gateway''s log, which numbers them, from after one
        serial up to another.


        Every tick, all gateways get those of the gateway''s own requests. The answer
        to a

        LogRequest has all requests'' changes.'
      type: object
      properties:
        type:
          enum:
          - LogChanges
        gateway:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        since:
          type: number
        after:
          type: integer
        up_to:
          type: integer
        summaries:
          type: array
          items:
            $ref: '#/components/schemas/RequestSummary'
          default: []
        state:
          anyOf:
          - $ref: '#/components/schemas/LogState'
          - type: 'null'
          default: null
      required:
      - type
      - gateway
      - since
      - after
      - up_to
    RequestSummary:
      title: RequestSummary
      description: Where a request's time went. It has none of the request's text.
      type: object
      properties:
        id:
          type: string
        version:
          type: integer
        trace_id:
          type: string
        gateway:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        tenant:
          type: string
        key:
          type: string
        route:
          type: string
        arrived:
          type: number
        as_of:
          type: number
        model:
          type: string
          default: ''
        phase:
          anyOf:
          - enum:
            - decode
            - prepare
            - prompt
            - queue
            - send
          - type: 'null'
          default: null
        phase_ms:
          type: object
          propertyNames:
            enum:
            - decode
            - prepare
            - prompt
            - queue
            - send
          additionalProperties:
            type: number
          default: {}
        status:
          anyOf:
          - type: integer
          - type: 'null'
          default: null
        error:
          type: string
          default: ''
        prompt_tokens:
          type: integer
          default: 0
        cached_tokens:
          type: integer
          default: 0
        generated_tokens:
          type: integer
          default: 0
        attempts:
          type: array
          items:
            $ref: '#/components/schemas/AttemptSummary'
          default: []
        attempt_count:
          type: integer
          default: 0
        losses:
          type: array
          items:
            $ref: '#/components/schemas/Loss'
          default: []
        stalls:
          type: array
          items:
            $ref: '#/components/schemas/RequestStall'
          default: []
        wait:
          anyOf:
          - $ref: '#/components/schemas/OngoingWait'
          - type: 'null'
          default: null
        unaccounted_engines:
          type: array
          items:
            type: string
            pattern: ^[A-Za-z0-9_-]{1,64}\Z
          default: []
      required:
      - id
      - version
      - trace_id
      - gateway
      - tenant
      - key
      - route
      - arrived
      - as_of
    AttemptSummary:
      title: AttemptSummary
      description: An attempt that got a slot.
      type: object
      properties:
        sequence:
          type: integer
        number:
          type: integer
        engine:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        slot:
          anyOf:
          - type: integer
          - type: 'null'
        started:
          type: number
        duration_ms:
          type: number
        outcome:
          enum:
          - cancelled
          - error
          - length
          - lost
          - paused
          - running
          - stop
          - yielded
        reason:
          type: string
          default: ''
      required:
      - sequence
      - number
      - engine
      - slot
      - started
      - duration_ms
      - outcome
    Loss:
      title: Loss
      description: Time lost to one cause.
      type: object
      properties:
        cause:
          type: string
        stage:
          anyOf:
          - type: integer
          - type: 'null'
        lost_ms:
          type: number
        link:
          type: string
          default: ''
        service:
          type: string
          default: ''
      required:
      - cause
      - stage
      - lost_ms
    RequestStall:
      title: RequestStall
      description: A stall, and where it was seen.
      type: array
      prefixItems:
      - $ref: '#/components/schemas/Stall'
      - type: string
        pattern: ^[A-Za-z0-9_-]{1,64}\Z
      - type: string
      minItems: 3
    Stall:
      title: Stall
      description: A stretch of time in which a sequence ran slower than it should
        have.
      type: object
      properties:
        started:
          type: number
        duration_ms:
          type: number
        losses:
          type: array
          items:
            $ref: '#/components/schemas/Loss'
          minItems: 1
        is_ongoing:
          type: boolean
          default: false
      required:
      - started
      - duration_ms
      - losses
    OngoingWait:
      title: OngoingWait
      description: A stall that grows with the clock, so that it need not be sent
        again until it changes.
      type: array
      prefixItems:
      - $ref: '#/components/schemas/RequestStall'
      - $ref: '#/components/schemas/Loss'
      minItems: 2
    LogState:
      title: LogState
      description: What a gateway that has copied a whole log knows, besides its summaries.
      type: object
      properties:
        shortfalls:
          type: array
          items:
            $ref: '#/components/schemas/Shortfall'
        copied:
          type: object
          additionalProperties:
            type: integer
      required:
      - shortfalls
      - copied
    Shortfall:
      title: Shortfall
      description: A log has dropped summaries of this tenant for lack of room, up
        to this time.
      type: array
      prefixItems:
      - type: string
      - type: boolean
      - type: number
      minItems: 3
    LogRequest:
      title: LogRequest
      description: Asks a gateway for the next changes to its log, because some were
        missed.
      type: object
      properties:
        type:
          enum:
          - LogRequest
        gateway:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        after:
          type: integer
      required:
      - type
      - gateway
      - after
    Usage:
      title: Usage
      description: What a gateway's clients have used since its last such message.
      type: object
      properties:
        type:
          enum:
          - Usage
        gateway:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        spent:
          type: object
          additionalProperties:
            type: integer
        ended:
          type: array
          items:
            $ref: '#/components/schemas/KeyUsage'
      required:
      - type
      - gateway
      - spent
      - ended
    KeyUsage:
      title: KeyUsage
      description: What the requests of one API key have used.
      type: object
      properties:
        tenant:
          type: string
        name:
          type: string
        requests:
          type: integer
          default: 0
        failed:
          type: integer
          default: 0
        prompt_tokens:
          type: integer
          default: 0
        cached_tokens:
          type: integer
          default: 0
        generated_tokens:
          type: integer
          default: 0
      required:
      - tenant
      - name
    Resync:
      title: Resync
      description: Asks an engine to list its cached pages from the start.
      type: object
      properties:
        type:
          enum:
          - Resync
      required:
      - type
    TilePixels:
      title: TilePixels
      description: The answer to a TileRequest.
      type: object
      properties:
        type:
          enum:
          - TilePixels
        digest:
          type: string
          contentEncoding: base64
        pixels:
          type: string
          contentEncoding: base64
      required:
      - type
      - digest
      - pixels
    CardRequest:
      title: CardRequest
      description: Asks an engine for a piece of its model's card.
      type: object
      properties:
        type:
          enum:
          - CardRequest
        gateway:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        piece:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
      required:
      - type
      - gateway
      - piece
    ReportRequest:
      title: ReportRequest
      description: Asks an engine for a Report.
      type: object
      properties:
        type:
          enum:
          - ReportRequest
        gateway:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        id:
          type: integer
        with_experts:
          type: boolean
          default: false
        windows_s:
          type: number
          minimum: 0
          maximum: 60
          default: 0.0
      required:
      - type
      - gateway
      - id
    StageOffer:
      title: StageOffer
      description: A stage that serves no engine. Repeated every tick.
      type: object
      properties:
        type:
          enum:
          - StageOffer
        stage:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        host:
          type: string
        service:
          type: string
        model:
          type: string
        weights:
          type: string
        kernel_version:
          type: integer
        hardware:
          $ref: '#/components/schemas/Hardware'
        loaded:
          anyOf:
          - $ref: '#/components/schemas/Layers'
          - type: 'null'
          default: null
        adapters:
          type: array
          items:
            type: string
          default: []
      required:
      - type
      - stage
      - host
      - service
      - model
      - weights
      - kernel_version
      - hardware
    Hardware:
      title: Hardware
      description: A stage's device, as an engine needs to know it to choose a split.
      type: object
      properties:
        description:
          type: string
        numerics:
          type: string
        free_bytes:
          type: integer
        sample_s:
          type: number
        is_gpu:
          type: boolean
          default: false
        matrix_bytes:
          type: object
          additionalProperties:
            type: integer
          default: {}
        cached_numerics:
          type: string
          default: ''
      required:
      - description
      - numerics
      - free_bytes
      - sample_s
    Layers:
      title: Layers
      description: 'What a stage holds: layers [first, end), and its part of the pools''
        entries.'
      type: object
      properties:
        first:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
        end:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
        pages:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
        sliding_pages:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
          default: 0
        states:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
          default: 0
        cache_type:
          enum:
          - f16
          - q8_0
          default: f16
        expert_slots:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
          default: 0
        context:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
          default: 0
        drafts:
          type: boolean
          default: false
      required:
      - first
      - end
      - pages
    Assignment:
      title: Assignment
      description: Takes a stage, and keeps it. Repeated every tick, and answered
        at once by a StageStatus.
      type: object
      properties:
        type:
          enum:
          - Assignment
        engine:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        epoch:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
        hop:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
        next:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        layers:
          $ref: '#/components/schemas/Layers'
        sent:
          type: number
      required:
      - type
      - engine
      - epoch
      - hop
      - next
      - layers
      - sent
    Release:
      title: Release
      description: Sets a stage free.
      type: object
      properties:
        type:
          enum:
          - Release
        engine:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        epoch:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
      required:
      - type
      - engine
      - epoch
    OfferRefusal:
      title: OfferRefusal
      description: Tells a stage why an engine that needs one does not take it.
      type: object
      properties:
        type:
          enum:
          - OfferRefusal
        engine:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        reason:
          type: string
      required:
      - type
      - engine
      - reason
    StageStatus:
      title: StageStatus
      description: The answer to an Assignment.
      type: object
      properties:
        type:
          enum:
          - StageStatus
        stage:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        epoch:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
        state:
          enum:
          - failed
          - loading
          - ready
          - taken
        asked:
          type: number
          default: 0.0
        answered:
          type: number
          default: 0.0
        progress:
          type: integer
          default: 0
        is_draining:
          type: boolean
          default: false
        is_memory_short:
          type: boolean
          default: false
        warm_up:
          type: array
          items:
            type: array
            minItems: 2
            maxItems: 2
            prefixItems:
            - type: integer
            - type: array
              items:
                $ref: '#/components/schemas/StageTiming'
            items: false
          default: []
        error:
          type: string
          default: ''
      required:
      - type
      - stage
      - epoch
      - state
    StageTiming:
      title: StageTiming
      description: A window's way through one stage, in seconds of the monotonic clock.
      type: array
      prefixItems:
      - type: number
      - type: number
      - type: number
      - type: number
      - type: number
      - type: number
      - type: array
        items:
          $ref: '#/components/schemas/ExpertFetch'
        default: []
      minItems: 6
    ExpertFetch:
      title: ExpertFetch
      description: Experts that a stage asked its loader threads for at one time.
      type: array
      prefixItems:
      - type: integer
      - type: number
      - type: number
      - type: number
      minItems: 4
    Handoff:
      title: Handoff
      description: A window on its way to a hop, or after the last one to its engine.
      type: object
      properties:
        type:
          enum:
          - Handoff
        engine:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        epoch:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
        serial:
          type: integer
        hop:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
        window:
          $ref: '#/components/schemas/Window'
        visits:
          type: array
          items:
            $ref: '#/components/schemas/Visit'
          default: []
        padding:
          type: string
          contentEncoding: base64
          default: ''
      required:
      - type
      - engine
      - epoch
      - serial
      - hop
      - window
    Window:
      title: Window
      description: One forward pass. Its parts take effect in the order of these fields.
      type: object
      properties:
        id:
          type: integer
        removed:
          type: array
          items:
            type: integer
          default: []
        added:
          type: array
          items:
            $ref: '#/components/schemas/NewSequence'
          default: []
        edits:
          type: array
          items:
            $ref: '#/components/schemas/TableEdit'
          default: []
        copies:
          type: array
          items:
            $ref: '#/components/schemas/Copy'
          default: []
        imports:
          type: array
          items:
            $ref: '#/components/schemas/Import'
          default: []
        exports:
          type: array
          items:
            $ref: '#/components/schemas/Export'
          default: []
        tokens:
          type: array
          items:
            type: integer
          default: []
        embeddings:
          type: array
          items:
            $ref: '#/components/schemas/Embeddings'
          default: []
        handoffs:
          type: array
          items:
            type: string
            contentEncoding: base64
          default: []
        spans:
          type: array
          items:
            $ref: '#/components/schemas/Span'
          default: []
        outputs:
          type: array
          items:
            $ref: '#/components/schemas/Output'
          default: []
        keep_logits:
          type: boolean
          default: false
      required:
      - id
    NewSequence:
      title: NewSequence
      description: A sequence that this window and later ones may name. Its tables
        start empty.
      type: array
      prefixItems:
      - type: integer
      - type: array
        items:
          type: integer
      - type: integer
      - anyOf:
        - $ref: '#/components/schemas/Sampling'
        - type: 'null'
      - type: integer
        default: 0
      - type: array
        items:
          type: array
          minItems: 2
          maxItems: 2
          prefixItems:
          - type: integer
          - type: number
          items: false
        default: []
      - type: array
        items:
          $ref: '#/components/schemas/Grid'
        default: []
      minItems: 4
    Grid:
      title: Grid
      description: 'Consecutive tokens that are the patches of an image, for the layers
        that treat those apart.


        They come row by row, in squares of `block` by `block`, each of which is row
        by row too.'
      type: array
      prefixItems:
      - type: integer
      - type: integer
      - type: integer
      - type: integer
        default: 1
      minItems: 3
    TableEdit:
      title: TableEdit
      description: Overwrites a sequence's table from index `first` on. The table
        grows, and never shrinks.
      type: array
      prefixItems:
      - type: integer
      - $ref: '#/components/schemas/Pool'
      - type: integer
      - type: array
        items:
          type: integer
      minItems: 4
    Pool:
      title: Pool
      description: A kind of per-sequence memory. A sequence has one table of entries
        for each.
      enum:
      - 0
      - 1
      - 2
    Copy:
      title: Copy
      description: Copies the contents of one entry of a pool into another.
      type: array
      prefixItems:
      - $ref: '#/components/schemas/Pool'
      - type: integer
      - type: integer
      minItems: 3
    Import:
      title: Import
      description: Fills an entry of a pool with what an Export gave.
      type: array
      prefixItems:
      - $ref: '#/components/schemas/Pool'
      - type: integer
      - type: array
        items:
          type: string
          contentEncoding: base64
      minItems: 3
    Export:
      title: Export
      description: Asks for the contents of an entry. Joined, the stages' parts are
        the same for any split.
      type: array
      prefixItems:
      - $ref: '#/components/schemas/Pool'
      - type: integer
      minItems: 2
    Embeddings:
      title: Embeddings
      description: Input rows, such as an image's, that replace the embeddings of
        their tokens.
      type: array
      prefixItems:
      - type: integer
      - type: string
        contentEncoding: base64
      minItems: 2
    Span:
      title: Span
      description: 'Rows that are consecutive tokens of one sequence. They follow
        those of the span before.


        For an encoder a span is a whole text, from position 0, and its sequence needs
        no pages.'
      type: array
      prefixItems:
      - type: integer
      - type: integer
      - type: integer
      - type: integer
        default: 0
      - type: integer
        default: 0
      - type: integer
        default: 0
      minItems: 3
    Output:
      title: Output
      description: 'A token to sample from a row''s logits. The replies to one prompt
        share its last row.


        A model that pools makes a vector instead, from this row and those before
        it in its span.'
      type: array
      prefixItems:
      - type: integer
      - type: integer
      - type: integer
      - type: integer
        default: -1
      minItems: 3
    Visit:
      title: Visit
      description: What one hop made of a window. All times are on the clock of that
        hop's process.
      type: array
      prefixItems:
      - $ref: '#/components/schemas/WindowResult'
      - type: number
      - type: number
      minItems: 3
    WindowResult:
      title: WindowResult
      type: object
      properties:
        id:
          type: integer
        tokens:
          type: array
          items:
            type: integer
          default: []
        logprobs:
          type: object
          additionalProperties:
            $ref: '#/components/schemas/Logprob'
          default: {}
        vectors:
          type: array
          items:
            type: string
            contentEncoding: base64
          default: []
        timings:
          type: array
          items:
            $ref: '#/components/schemas/StageTiming'
          default: []
        links:
          type: array
          items:
            $ref: '#/components/schemas/Link'
          default: []
        handoffs:
          type: array
          items:
            type: string
            contentEncoding: base64
          default: []
        exported:
          type: array
          items:
            type: array
            items:
              type: string
              contentEncoding: base64
          default: []
        mask_wait_s:
          type: number
          default: 0.0
        lookups:
          type: array
          items:
            $ref: '#/components/schemas/Lookups'
          default: []
        expert_demand:
          type: string
          contentEncoding: base64
          default: ''
        error:
          anyOf:
          - $ref: '#/components/schemas/Failure'
          - type: 'null'
          default: null
        drafts:
          type: object
          additionalProperties:
            type: array
            items:
              type: integer
          default: {}
      required:
      - id
    Logprob:
      title: Logprob
      description: A token's log-probability, and the likeliest tokens at its position.
      type: array
      prefixItems:
      - type: number
      - type: string
        contentEncoding: base64
        default: ''
      minItems: 1
    Link:
      title: Link
      description: A window's way from one process to the next, on the clock of its
        timings.
      type: array
      prefixItems:
      - type: integer
      - type: number
      - type: number
      minItems: 3
    Lookups:
      title: Lookups
      description: Lookups in the expert cache. Each is one (row, layer, chosen expert).
      type: array
      prefixItems:
      - type: integer
        default: 0
      - type: integer
        default: 0
      - type: integer
        default: 0
      minItems: 0
    Failure:
      title: Failure
      description: Programs decide by the code. The message is for people.
      type: object
      properties:
        code:
          enum:
          - grammar_failed
          - image_failed
          - invalid_sequence
          - window_failed
        message:
          type: string
      required:
      - code
      - message
    StageMasks:
      title: StageMasks
      description: A grammar's masks, which go straight to the last stage.
      type: object
      properties:
        type:
          enum:
          - StageMasks
        engine:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        epoch:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
        masks:
          $ref: '#/components/schemas/Masks'
      required:
      - type
      - engine
      - epoch
      - masks
    Masks:
      title: Masks
      description: 'The tokens that a sequence''s grammar allows. They are made while
        their window runs.


        An output of a sequence that has a grammar waits briefly for the Masks whose
        `position` is that

        of the sequence''s first sampled output in the window. The core keeps each
        sequence''s latest.'
      type: array
      prefixItems:
      - type: integer
      - type: integer
      - type: array
        items:
          type: string
          contentEncoding: base64
      minItems: 3
    QueueNews:
      title: QueueNews
      description: 'Changes to the attempts of one gateway that wait at an allocator.


        Each change has the next serial, and the last serial is repeated every tick.
        So a gateway

        notices any loss, and waiting attempts need never be listed again.'
      type: object
      properties:
        type:
          enum:
          - QueueNews
        queue_id:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        serial:
          type: integer
        queued:
          type: array
          items:
            type: integer
          default: []
        placed:
          type: array
          items:
            type: integer
          default: []
      required:
      - type
      - queue_id
      - serial
    Rejected:
      title: Rejected
      description: The queue is full.
      type: object
      properties:
        type:
          enum:
          - Rejected
        attempts:
          type: array
          items:
            type: integer
        limit:
          type: integer
        unit:
          enum:
          - requests
          - sequences
          default: requests
      required:
      - type
      - attempts
      - limit
    Frame:
      title: Frame
      description: News of all of a gateway's sequences on one engine.
      type: object
      properties:
        type:
          enum:
          - Frame
        engine:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        fingerprint:
          type: string
        sent_s:
          type: number
        updates:
          type: array
          items:
            $ref: '#/components/schemas/Update'
      required:
      - type
      - engine
      - fingerprint
      - sent_s
      - updates
    Update:
      title: Update
      description: An attempt's tokens from `position` on. With none, it says that
        the attempt is alive.
      type: object
      properties:
        attempt:
          type: integer
        position:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
        tokens:
          type: array
          items:
            type: integer
            minimum: 0
            exclusiveMaximum: 2147483648
          default: []
        logprobs:
          type: array
          items:
            $ref: '#/components/schemas/Logprob'
          default: []
        record:
          anyOf:
          - $ref: '#/components/schemas/Record'
          - type: 'null'
          default: null
        account:
          anyOf:
          - $ref: '#/components/schemas/Account'
          - type: 'null'
          default: null
      required:
      - attempt
      - position
    Record:
      title: Record
      description: How an attempt ended, and what it cost.
      type: object
      properties:
        finish:
          enum:
          - cancelled
          - error
          - length
          - stop
          - yielded
        cached_tokens:
          type: integer
          default: 0
        prompt_ms:
          type: number
          default: 0.0
        predicted_ms:
          type: number
          default: 0.0
        error:
          anyOf:
          - $ref: '#/components/schemas/Failure'
          - type: 'null'
          default: null
        lookups:
          anyOf:
          - $ref: '#/components/schemas/Lookups'
          - type: 'null'
          default: null
        drafted:
          type: integer
          default: 0
        accepted:
          type: integer
          default: 0
        vectors:
          type: string
          contentEncoding: base64
          default: ''
      required:
      - finish
    Account:
      title: Account
      description: 'All that an engine knows of an attempt''s time so far, so the
        latest is the only one needed.


        Its times are seconds since 1970, on the clock of that engine''s spans.'
      type: object
      properties:
        slot:
          type: integer
        placed:
          type: number
        first_token:
          anyOf:
          - type: number
          - type: 'null'
          default: null
        ended:
          anyOf:
          - type: number
          - type: 'null'
          default: null
        losses:
          type: array
          items:
            $ref: '#/components/schemas/Loss'
          default: []
        stalls:
          type: array
          items:
            $ref: '#/components/schemas/Stall'
          default: []
        is_overdue:
          type: boolean
          default: false
        service:
          type: string
          default: ''
        tags:
          type: object
          additionalProperties:
            anyOf:
            - type: string
            - type: integer
            - type: number
          default: {}
        has_slow_windows:
          type: boolean
          default: false
      required:
      - slot
      - placed
    TileRequest:
      title: TileRequest
      description: Asks a gateway for the pixels of a tile in this attempt's prompt.
      type: object
      properties:
        type:
          enum:
          - TileRequest
        engine:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        attempt:
          type: integer
        digest:
          type: string
          contentEncoding: base64
      required:
      - type
      - engine
      - attempt
      - digest
    ModelCard:
      title: ModelCard
      description: All that a gateway needs to turn text into a model's tokens and
        back.
      type: object
      properties:
        type:
          enum:
          - ModelCard
        digest:
          type: string
        token_ids:
          type: string
        tokenizer:
          type: string
        chat_template:
          anyOf:
          - type: string
          - type: 'null'
        bos_token:
          type: string
        eos_token:
          type: string
        vocabulary:
          type: integer
        vision:
          anyOf:
          - $ref: '#/components/schemas/Vision'
          - type: 'null'
          default: null
        sampling:
          type: object
          additionalProperties:
            anyOf:
            - type: number
            - type: string
          default: {}
        tool_use_template:
          anyOf:
          - type: string
          - type: 'null'
          default: null
        special_tokens:
          type: object
          additionalProperties:
            anyOf:
            - type: string
            - type: array
              items:
                type: string
          default: {}
        vectors:
          anyOf:
          - $ref: '#/components/schemas/Vectors'
          - type: 'null'
          default: null
        infill:
          anyOf:
          - $ref: '#/components/schemas/Infill'
          - type: 'null'
          default: null
      required:
      - type
      - digest
      - token_ids
      - tokenizer
      - chat_template
      - bos_token
      - eos_token
      - vocabulary
    Vision:
      title: Vision
      description: 'How a model takes images. Each becomes one tile or several, which
        are encoded apart.


        By `sizing`, an image is scaled to `longest_edge` and cut into square `tiles`;
        is stretched to

        one `square`; keeps its shape and, if its tokens are within the bounds, its
        size (`bounded`); or

        keeps its shape and is `filled` to the most tokens.'
      type: object
      properties:
        sizing:
          enum:
          - bounded
          - filled
          - square
          - tiles
        token_edge:
          type: integer
        most_tokens:
          type: integer
        marker:
          type: string
        placeholder:
          type: string
        opening:
          type: string
          default: ''
        closing:
          type: string
          default: ''
        least_tokens:
          type: integer
          default: 1
        longest_edge:
          type: integer
          default: 0
        resample:
          type: integer
          default: 1
        has_grids:
          type: boolean
          default: false
        is_whole:
          type: boolean
          default: false
      required:
      - sizing
      - token_edge
      - most_tokens
      - marker
      - placeholder
    Vectors:
      title: Vectors
      description: How a model that embeds or reranks takes its texts, and what is
        left to do to its vectors.
      type: object
      properties:
        task:
          enum:
          - embed
          - rerank
        width:
          type: integer
        is_encoder:
          type: boolean
        normalises:
          type: boolean
          default: false
        has_sigmoid:
          type: boolean
          default: false
        lowercases:
          type: boolean
          default: false
        prompts:
          type: object
          additionalProperties:
            type: string
          default: {}
        default_prompt:
          type: string
          default: ''
      required:
      - task
      - width
      - is_encoder
    Infill:
      title: Infill
      description: The tokens with which a model is asked for the code between a prefix
        and a suffix.
      type: object
      properties:
        prefix:
          type: integer
        suffix:
          type: integer
        middle:
          anyOf:
          - type: integer
          - type: 'null'
        repository:
          anyOf:
          - type: integer
          - type: 'null'
          default: null
        file:
          anyOf:
          - type: integer
          - type: 'null'
          default: null
        ends:
          type: array
          items:
            type: integer
          default: []
      required:
      - prefix
      - suffix
      - middle
    Report:
      title: Report
      description: An engine's slots and metrics at one moment.
      type: object
      properties:
        type:
          enum:
          - Report
        id:
          type: integer
        engine:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        model:
          type: string
        slots:
          type: array
          items:
            $ref: '#/components/schemas/SlotReport'
        metrics:
          type: array
          items:
            $ref: '#/components/schemas/MetricFamily'
        experts:
          anyOf:
          - $ref: '#/components/schemas/ExpertReport'
          - type: 'null'
          default: null
        windows:
          type: array
          items:
            $ref: '#/components/schemas/WindowReport'
          default: []
        remote_stages:
          type: array
          items:
            $ref: '#/components/schemas/StageReport'
          default: []
      required:
      - type
      - id
      - engine
      - model
      - slots
      - metrics
    SlotReport:
      title: SlotReport
      description: A slot as an operator sees it.
      type: object
      properties:
        id:
          type: integer
        group:
          type: integer
        state:
          enum:
          - decode
          - idle
          - prefill
          - waiting
        request:
          anyOf:
          - type: string
          - type: 'null'
          default: null
        prompt_tokens:
          type: integer
          default: 0
        generated_tokens:
          type: integer
          default: 0
        pages:
          type: integer
          default: 0
        spare:
          type: boolean
          default: false
        tenant:
          type: string
          default: ''
      required:
      - id
      - group
      - state
    MetricFamily:
      title: MetricFamily
      description: A Prometheus metric, with its samples as (name, labels, value).
      type: object
      properties:
        name:
          type: string
        type:
          enum:
          - counter
          - gauge
          - histogram
        help:
          type: string
        samples:
          type: array
          items:
            type: array
            minItems: 3
            maxItems: 3
            prefixItems:
            - type: string
            - type: object
              additionalProperties:
                type: string
            - type: number
            items: false
      required:
      - name
      - type
      - help
      - samples
    ExpertReport:
      title: ExpertReport
      description: An engine's expert cache.
      type: object
      properties:
        experts:
          type: integer
        held:
          type: integer
        hits:
          type: integer
        misses:
          type: integer
        sizes:
          type: array
          items:
            $ref: '#/components/schemas/CacheSize'
      required:
      - experts
      - held
      - hits
      - misses
      - sizes
    CacheSize:
      title: CacheSize
      description: The decode hit rate that an expert cache of this size would have
        had lately.
      type: object
      properties:
        mib:
          type: integer
        experts:
          type: integer
        hit_rate:
          type: number
      required:
      - mib
      - experts
      - hit_rate
    WindowReport:
      title: WindowReport
      description: A finished window. Its times are in milliseconds before the report.
      type: array
      prefixItems:
      - type: integer
      - type: integer
      - type: integer
      - type: integer
      - type: array
        items:
          type: array
          minItems: 3
          maxItems: 3
          prefixItems:
          - type: number
          - type: number
          - type: number
          items: false
      - type: array
        items:
          type: array
          minItems: 3
          maxItems: 3
          prefixItems:
          - type: integer
          - type: number
          - type: number
          items: false
        default: []
      minItems: 5
    StageReport:
      title: StageReport
      description: A stage that is in another process than its engine.
      type: object
      properties:
        stage:
          type: integer
        id:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        service:
          type: string
      required:
      - stage
      - id
      - service
