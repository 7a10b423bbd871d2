from contextlib import closing

from playwright.sync_api import expect

from tests.support.browser import Tab, chromium
from tests.support.server import Server
from tests.support.users import PASSWORD


def fill_in(page, button, **fields):
    for name, value in fields.items():
        page.fill(f"[name={name}]", value)
    page.get_by_role("button", name=button).click()


def test_from_an_open_console_to_signing_in_and_out():
    with Server() as server, chromium() as browser, closing(Tab(browser, 390)) as tab:
        page = tab.page
        page.goto(f"{server.url}/console/users")
        fill_in(page, "Add user", name="Ada", password=PASSWORD)
        expect(page.get_by_text("Everyone signs in from now on")).to_be_visible()
        fill_in(page, "Sign in", password="not the one")
        expect(page.locator("#problem")).to_contain_text("wrong")
        fill_in(page, "Sign in", password=PASSWORD)
        page.wait_for_url(f"{server.url}/console/users")
        fill_in(page, "Add user", name="bob", password=PASSWORD)
        expect(page.get_by_role("link", name="bob")).to_be_visible()
        assert page.evaluate("document.cookie") == ""
        assert page.evaluate("document.documentElement.scrollWidth") <= 390

        page.get_by_role("button", name="Sign out").click()
        page.wait_for_url(f"{server.url}/console/login")
        page.goto(f"{server.url}/console/account")
        fill_in(page, "Sign in", name="bob", password=PASSWORD)
        fill_in(page, "Change password", current=PASSWORD, password="another one")
        expect(page.get_by_text("Your password is changed")).to_be_visible()
        expect(page.get_by_role("link", name="Users")).to_have_count(0)
        assert [error for error in tab.errors if "401" not in error] == []

        with browser.new_context(java_script_enabled=False) as plain:
            page = plain.new_page()
            page.goto(f"{server.url}/console/login")
            with page.expect_request(lambda request: request.is_navigation_request()) as sent:
                fill_in(page, "Sign in", name="ada", password=PASSWORD)
            assert "horse" not in sent.value.url
