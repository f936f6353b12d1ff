"""Fleets of real processes."""

from testing.api import Api
from testing.processes import wait_for


class Fleet:
    """A gateway, the allocator and an engine of four slots, on a cluster of three NATS servers."""

    def __init__(self, processes, model):
        self._processes, self._model = processes, model
        self.brokers = processes.nats_cluster()
        self._on_nats = ("--nats", ",".join(broker.address for broker in self.brokers))
        self.engines = []
        self.allocator = processes.bellpull("allocator", *self._on_nats)
        self.api = None
        self.add_engine()
        self.gateway = self.add_gateway()
        self.api = Api(self.gateway.url)

    def add_gateway(self, *flags):
        gateway = self._processes.bellpull("gateway", *self._on_nats, *flags)
        gateway.ready()
        return gateway

    def add_engine(self, *flags, model=None):
        usual = ("-m", model or self._model, "--alias", "smol", "--batch", 4, "--threads", 1)
        engine = self._processes.bellpull("engine", *self._on_nats, *usual, *flags)
        self.engines.append(engine)
        if self.api:
            engine.id = engine.says(r"(engine-\w+) is ready")[1]
            self.allocator.says(f"{engine.id} serves")
            wait_for(lambda: engine.id in str(self.api.get("/slots")), "the engine")
        return engine

    def busy_engine(self):
        (name,) = {slot["engine"] for slot in self.api.busy_slots()}
        return next(engine for engine in self.engines if f"{name} is ready" in engine.log)

    def broker_of(self, process):
        address = process.says(r"connected to NATS at (\S+)")[1]
        return next(broker for broker in self.brokers if broker.address == address)


class PacedFleet:
    """Two gateways, the allocator and a paced engine, which reaches NATS through a relay."""

    def __init__(self, processes, *gateway_flags, slots=2, env=None):
        self._processes, self._slots, self._env = processes, slots, env
        self._gateway_flags = gateway_flags
        self.broker = processes.nats()
        self._on_nats = ("--nats", self.broker.address)
        self.link = processes.slow_link(self.broker)
        self.engine = self.add_engine(self.link.url)
        self.allocator = self.add_allocator()
        self.gateways = [self.add_gateway(), self.add_gateway()]
        self.apis = [Api(gateway.ready()) for gateway in self.gateways]

    def add_engine(self, address=None):
        pace = ("--batch", self._slots, "--window-ms", 10, "--row-ms", 0)
        return self._processes.paced("--nats", address or self.broker.address, *pace, env=self._env)

    def add_allocator(self):
        return self._processes.bellpull("allocator", *self._on_nats, env=self._env)

    def add_gateway(self):
        flags = (*self._on_nats, *self._gateway_flags)
        return self._processes.bellpull("gateway", *flags, env=self._env)
