"""Where probes go in one binary: functions, their exits, and USDT markers."""
