"""Takes the documentation's screenshots of the newest run in the store. Use a real run, made on a quiet machine."""

import sys
from pathlib import Path

from kernelgrove import storage

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests" / "support"))
from workbench import chromium, serving, visit  # noqa: E402

if __name__ == "__main__":
    with serving(storage.home()) as served, chromium() as browser:
        for page, scheme in (("overview", "light"), ("candidate", "dark")):
            tab = browser.new_page(
                viewport={"width": 1360, "height": 1000}, device_scale_factor=1.5, color_scheme=scheme
            )
            visit(tab, served, page)
            if page == "candidate":
                tab.get_by_text("Against the original").click()
            tab.wait_for_timeout(3000)
            tab.screenshot(path=ROOT / "assets" / "screenshots" / f"{page}.png")
