from tests.unit.formats.exported import recording as recording
