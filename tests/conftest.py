import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
for name in ("LONGREIN_ADDRESS", "LONGREIN_TOKEN"):
    os.environ.pop(name, None)
