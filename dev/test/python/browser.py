"""A headless Chromium, driven through the DevTools protocol on a pair of pipes."""

import json
import os
import shutil
import subprocess
import time

BROWSER = next(filter(shutil.which, ["chromium-headless-shell", "chromium", "google-chrome"]), None)


class Browser:
    def __init__(self, profile):
        flags = ["--headless", "--no-sandbox", "--no-proxy-server", "--disable-background-networking"]
        command = [BROWSER, *flags, f"--user-data-dir={profile}", "--remote-debugging-pipe"]
        # It reads descriptor 3 and writes 4.
        pipes = ["sh", "-c", 'exec "$@" 3<&0 4>&1 < /dev/null > /dev/null 2>&1', "sh"]
        self.process = subprocess.Popen([*pipes, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.unread, self.sent, self.session = b"", 0, {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.stdin.close()
        self.process.stdout.close()
        self.process.terminate()
        self.process.wait(60)

    def call(self, method, **params):
        self.sent += 1
        asked = {"id": self.sent, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(asked).encode() + b"\0")
        while True:
            while b"\0" not in self.unread:
                more = os.read(self.process.stdout.fileno(), 1 << 16)
                assert more, "the browser has gone"
                self.unread += more
            text, self.unread = self.unread.split(b"\0", 1)
            if (message := json.loads(text)).get("id") == self.sent:
                return message.get("result", {})

    def value(self, expression):
        """None if it throws."""
        done = self.call("Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True)
        return done.get("result", {}).get("value")

    def wait_for(self, expression):
        deadline = time.monotonic() + 120
        while not (found := self.value(expression)):
            assert time.monotonic() < deadline, self.value("document.body.innerText")
            time.sleep(0.05)
        return found

    def open(self, url):
        self.call("Page.navigate", url=url)
        self.wait_for(f"location.href == {json.dumps(url)} && document.readyState == 'complete'")

    def type(self, element, text):
        """Types into the element with that id, and presses Enter."""
        self.value(f"document.getElementById('{element}').focus()")
        self.call("Input.insertText", text=text)
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r", windowsVirtualKeyCode=13)
