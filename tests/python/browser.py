"""Headless Chromium, driven over a pair of pipes. It opens local files and pages on the loopback
address, and resolves no host."""

import json
import os
import select
import subprocess
import sys

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--no-sandbox",  # it cannot have one as root or in a container
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-breakpad",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "about:blank",
]

# Chromium reads commands from descriptor 3, and answers on 4.
LAUNCHER = """import os, sys
os.dup2(0, 3), os.dup2(1, 4), os.dup2(2, 1)
os.execv(sys.argv[1], sys.argv[1:])"""
PATIENCE_S = 120


class Browser:
    def __init__(self, program, profile, flags=("--disable-gpu",)):
        self.process = subprocess.Popen(
            [sys.executable, "-c", LAUNCHER, program, *flags, *FLAGS, f"--user-data-dir={profile}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self.unread = b""
        self.events = []
        self.session = {}
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self.session = self.call("Target.attachToTarget", targetId=target, flatten=True)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")

    def close(self):
        self.process.stdin.close()  # which asks it to exit
        try:
            self.process.wait(20)
        finally:
            self.process.kill()
            self.process.stdout.close()

    def _receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], PATIENCE_S)[0], "it hangs"
            more = os.read(self.process.stdout.fileno(), 1 << 20)
            assert more, "the browser has exited"
            self.unread += more
        message, self.unread = self.unread.split(b"\0", 1)
        return json.loads(message)

    def call(self, method, **params):
        request = {"id": 1, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while "id" not in (message := self._receive()):
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def happened(self, *methods):
        return [event["params"] for event in self.events if event["method"] in methods]

    def open(self, place):
        """Takes a path or a URL."""
        metrics = {"width": 1280, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **metrics)
        self.events = []
        self.call(
            "Page.navigate", url=place if isinstance(place, str) else place.resolve().as_uri()
        )
        while not self.happened("Page.loadEventFired"):
            self.events.append(self._receive())

    def evaluate(self, expression):
        answer = self.call(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        return self.evaluate(
            f"[...document.querySelectorAll({json.dumps(selector)})].map(it => it.textContent)"
        )

    def click(self, selector):
        """Clicks with the mouse, so the element must be on top."""
        x, y = self.evaluate(
            f"""{{ const it = document.querySelector({json.dumps(selector)});
                   it.scrollIntoView({{block: "nearest"}});
                   const box = it.getBoundingClientRect();
                   [box.x + box.width / 2, box.y + box.height / 2] }}"""
        )
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def enter(self, selector, text):
        self.click(selector)
        self.call("Input.insertText", text=text)
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter")
