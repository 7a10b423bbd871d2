"""Puts the console's parts together."""

import contextlib
from collections.abc import AsyncIterator

from starlette.types import ASGIApp

from tokenrig.config.machine import home_folder
from tokenrig.console.compare import Compare
from tokenrig.console.context import Site
from tokenrig.console.models import Models
from tokenrig.console.openapi import openapi_route
from tokenrig.console.queue.dispatcher import Dispatcher
from tokenrig.console.queue.routes import QueueApi
from tokenrig.console.rendering import asset_routes
from tokenrig.console.route import Route
from tokenrig.console.router import Router
from tokenrig.console.runs.digest_backfill import Backfill
from tokenrig.console.runs.routes import run_routes
from tokenrig.console.saved_tests.pages import TestPages
from tokenrig.console.saved_tests.routes import TestApi
from tokenrig.console.targets.routes import TargetRoutes
from tokenrig.console.uploads.routes import UploadRoutes
from tokenrig.console.users.routes import Login, UserAdmin
from tokenrig.console.users.sessions import Sessions
from tokenrig.console.webhooks.routes import webhook_routes
from tokenrig.loadtest.metrics.digests import Digests
from tokenrig.server.console_messages import Setup
from tokenrig.store.database import Database


def route_table(site: Site, dispatcher: Dispatcher | None = None) -> list[Route]:
    """Without a running dispatcher, queued runs are left to another console."""
    dispatcher = dispatcher or Dispatcher(site)
    sessions = Sessions(site)
    backfill = Backfill(Digests(site.database))
    routes = [
        *asset_routes(),
        *Login(sessions).routes(),
        *UserAdmin(sessions).routes(),
        *TargetRoutes(site).routes(),
        *TestApi(site).routes(),
        *TestPages(site).routes(),
        *UploadRoutes(site).routes(),
        *QueueApi(site, dispatcher).routes(),
        *run_routes(site, backfill),
        *webhook_routes(site, dispatcher.webhooks),
        *Models(site).routes(),
        *Compare(site, backfill).routes(),
    ]
    return [*routes, openapi_route(routes)]


@contextlib.asynccontextmanager
async def running_console(setup: Setup) -> AsyncIterator[ASGIApp]:
    home = home_folder()
    with contextlib.closing(Database(home)) as database:
        site = Site(setup, home, database)
        dispatcher = Dispatcher(site)
        routes = route_table(site, dispatcher)
        async with dispatcher.running():
            yield Router(Sessions(site).identify, setup.limits).app(routes)
