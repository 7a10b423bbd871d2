"""Assembles the console: its route table, its database and the dispatcher of its queue."""

import contextlib
from collections.abc import AsyncIterator

from starlette.types import ASGIApp

from tokenrig.config.machine import home_folder
from tokenrig.console.compare import CompareRoutes
from tokenrig.console.context import ConsoleContext
from tokenrig.console.models import ModelRoutes
from tokenrig.console.openapi import openapi_route
from tokenrig.console.queue.dispatcher import Dispatcher
from tokenrig.console.queue.routes import QueueRoutes
from tokenrig.console.rendering import asset_routes
from tokenrig.console.route import Route
from tokenrig.console.router import Router
from tokenrig.console.runs.digest_backfill import DigestBackfill
from tokenrig.console.runs.routes import run_routes
from tokenrig.console.saved_tests.pages import SavedTestPages
from tokenrig.console.saved_tests.routes import SavedTestRoutes
from tokenrig.console.targets.routes import TargetRoutes
from tokenrig.console.uploads.routes import UploadRoutes
from tokenrig.console.users.routes import LoginRoutes, UserRoutes
from tokenrig.console.users.sessions import Sessions
from tokenrig.console.webhooks.routes import webhook_routes
from tokenrig.loadtest.metrics.digests import Digests
from tokenrig.server.console_messages import Setup
from tokenrig.store.database import Database


def route_table(context: ConsoleContext, dispatcher: Dispatcher | None = None) -> list[Route]:
    """Lists every route. Queued runs start only while `dispatcher` is running."""
    dispatcher = dispatcher or Dispatcher(context)
    sessions = Sessions(context)
    backfill = DigestBackfill(Digests(context.database))
    routes = [
        *asset_routes(),
        *LoginRoutes(sessions).routes(),
        *UserRoutes(sessions).routes(),
        *TargetRoutes(context).routes(),
        *SavedTestRoutes(context).routes(),
        *SavedTestPages(context).routes(),
        *UploadRoutes(context).routes(),
        *QueueRoutes(context, dispatcher).routes(),
        *run_routes(context, backfill),
        *webhook_routes(context, dispatcher.webhooks),
        *ModelRoutes(context).routes(),
        *CompareRoutes(context, backfill).routes(),
    ]
    return [*routes, openapi_route(routes)]


@contextlib.asynccontextmanager
async def running_console(setup: Setup) -> AsyncIterator[ASGIApp]:
    home = home_folder()
    with contextlib.closing(Database(home)) as database:
        context = ConsoleContext(setup, home, database)
        dispatcher = Dispatcher(context)
        routes = route_table(context, dispatcher)
        async with dispatcher.running():
            yield Router(Sessions(context).identify, setup.limits).app(routes)
