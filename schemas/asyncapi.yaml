asyncapi: 3.0.0
info:
  title: Bellpull's bus
  version: '4'
defaultContentType: application/msgpack
channels:
  allocator:
    address: bellpull.allocator
    messages:
      Submit:
        payload:
          type: array
          items:
          - const: 4
          - $ref: '#/components/schemas/Submit'
      Snapshot:
        payload:
          type: array
          items:
          - const: 4
          - $ref: '#/components/schemas/Snapshot'
      Refusal:
        payload:
          type: array
          items:
          - const: 4
          - $ref: '#/components/schemas/Refusal'
  fromGateways:
    address: bellpull.gateways
    messages:
      Heartbeat:
        payload:
          type: array
          items:
          - const: 4
          - $ref: '#/components/schemas/Heartbeat'
      Cancel:
        payload:
          type: array
          items:
          - const: 4
          - $ref: '#/components/schemas/Cancel'
  status:
    address: bellpull.status
    messages:
      EngineStatus:
        payload:
          type: array
          items:
          - const: 4
          - $ref: '#/components/schemas/EngineStatus'
      AllocatorStatus:
        payload:
          type: array
          items:
          - const: 4
          - $ref: '#/components/schemas/AllocatorStatus'
  loading:
    address: bellpull.loading
    messages:
      EngineLoading:
        payload:
          type: array
          items:
          - const: 4
          - $ref: '#/components/schemas/EngineLoading'
  machine:
    address: bellpull.machine.{id}
    messages:
      CoreClaim:
        payload:
          type: array
          items:
          - const: 4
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
          - const: 4
          - $ref: '#/components/schemas/CardPiece'
    parameters:
      id:
        description: The cards's id.
  stalls:
    address: bellpull.stalls
    messages:
      StallReport:
        payload:
          type: array
          items:
          - const: 4
          - $ref: '#/components/schemas/StallReport'
  usage:
    address: bellpull.usage
    messages:
      Usage:
        payload:
          type: array
          items:
          - const: 4
          - $ref: '#/components/schemas/Usage'
  engine:
    address: bellpull.engine.{id}
    messages:
      Placement:
        payload:
          type: array
          items:
          - const: 4
          - $ref: '#/components/schemas/Placement'
      Probe:
        payload:
          type: array
          items:
          - const: 4
          - $ref: '#/components/schemas/Probe'
      Resync:
        payload:
          type: array
          items:
          - const: 4
          - $ref: '#/components/schemas/Resync'
      TilePixels:
        payload:
          type: array
          items:
          - const: 4
          - $ref: '#/components/schemas/TilePixels'
      CardRequest:
        payload:
          type: array
          items:
          - const: 4
          - $ref: '#/components/schemas/CardRequest'
      ReportRequest:
        payload:
          type: array
          items:
          - const: 4
          - $ref: '#/components/schemas/ReportRequest'
    parameters:
      id:
        description: The engine's id.
  gateway:
    address: bellpull.gateway.{id}
    messages:
      QueueNews:
        payload:
          type: array
          items:
          - const: 4
          - $ref: '#/components/schemas/QueueNews'
      Rejected:
        payload:
          type: array
          items:
          - const: 4
          - $ref: '#/components/schemas/Rejected'
      Frame:
        payload:
          type: array
          items:
          - const: 4
          - $ref: '#/components/schemas/Frame'
      TileRequest:
        payload:
          type: array
          items:
          - const: 4
          - $ref: '#/components/schemas/TileRequest'
      ModelCard:
        payload:
          type: array
          items:
          - const: 4
          - $ref: '#/components/schemas/ModelCard'
      Report:
        payload:
          type: array
          items:
          - const: 4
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
      description: One square of an image. It stands for `Vision.tile_tokens` tokens
        of the prompt.
      type: object
      properties:
        position:
          type: integer
          minimum: 0
          exclusiveMaximum: 2147483648
        digest:
          type: string
          contentEncoding: base64
      required:
      - position
      - digest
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
    AllocatorStatus:
      title: AllocatorStatus
      description: An allocator is running. Repeated every tick.
      type: object
      properties:
        type:
          enum:
          - AllocatorStatus
      required:
      - type
    EngineLoading:
      title: EngineLoading
      description: An engine that has no model yet. Repeated every tick, and sent
        once more if it fails.
      type: object
      properties:
        type:
          enum:
          - EngineLoading
        model:
          type: string
        error:
          type: string
          default: ''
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
    StallReport:
      title: StallReport
      description: A stall of one sequence. It is sent again, under the same id, while
        the stall grows.
      type: object
      properties:
        type:
          enum:
          - StallReport
        id:
          type: string
        source:
          type: string
          pattern: ^[A-Za-z0-9_-]{1,64}\Z
        request:
          type: string
        trace_id:
          type: string
        started:
          type: number
        duration_ms:
          type: number
        losses:
          type: array
          items:
            $ref: '#/components/schemas/Loss'
          minItems: 1
        tenant:
          type: string
          default: ''
      required:
      - type
      - id
      - source
      - request
      - trace_id
      - started
      - duration_ms
      - losses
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
      required:
      - cause
      - stage
      - lost_ms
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
      required:
      - attempt
      - position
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
      required:
      - finish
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
      description: 'How a model takes images: scaled to `longest_edge`, then cut into
        square tiles.'
      type: object
      properties:
        tile_edge:
          type: integer
        tile_tokens:
          type: integer
        longest_edge:
          type: integer
        token:
          type: integer
      required:
      - tile_edge
      - tile_tokens
      - longest_edge
      - token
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
      minItems: 5
