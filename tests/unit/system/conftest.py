from tests.unit.system.stored_runs import run as run
