from tests.unit.worker.started import worker as worker
