"""Adds the guards to the project's broker, with the ``DRAMATIQ_GUARDS`` setting."""

from collections.abc import Mapping
from typing import Any

import dramatiq
from django.apps import AppConfig, apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string

from .._config.errors import ConfigurationError
from .._worker import guards_of, install


class GuardsConfig(AppConfig):
    name = "dramatiq_guards.django"
    label = "dramatiq_guards"
    verbose_name = "Dramatiq guards"

    # The guards must be there before any actor is declared, and a project's models often import actors.
    # So they are added as soon as django_dramatiq has made the broker, which is earlier than ready().

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._is_installed = False
        if "django_dramatiq" in apps.app_configs:
            self._install()

    def import_models(self) -> None:
        if not self._is_installed:
            self._install()
        super().import_models()

    def ready(self) -> None:
        if isinstance(path := _read_setting().get("on_event"), str):
            self._listener = import_string(path)

    def _install(self) -> None:
        self._is_installed = True
        broker, keywords = dramatiq.broker.global_broker, _read_setting()
        if broker is None:
            raise ImproperlyConfigured("dramatiq_guards.django found no broker. Add django_dramatiq to INSTALLED_APPS.")
        if guards_of(broker):
            if keywords:
                raise ImproperlyConfigured(
                    "DRAMATIQ_GUARDS adds the guards itself. Remove them from the MIDDLEWARE of DRAMATIQ_BROKER."
                )
            return
        if isinstance(keywords.get("on_event"), str):
            # The listener's module may import models, so it is imported in ready().
            keywords["on_event"] = lambda event: self._listener(event)
        try:
            install(broker, **keywords)
        except ConfigurationError as error:
            raise ImproperlyConfigured(f"DRAMATIQ_GUARDS: {error}") from None


def _read_setting() -> dict[str, Any]:
    """The keywords of ``install()``. Django's settings are often in capitals, so either case will do."""
    given = getattr(settings, "DRAMATIQ_GUARDS", {})
    if not isinstance(given, Mapping):
        raise ImproperlyConfigured("DRAMATIQ_GUARDS must be a dict, such as {'limiters': {'crm': '100/min'}}.")
    keywords = {str(name).lower(): value for name, value in given.items()}
    if len(keywords) < len(given):
        raise ImproperlyConfigured("DRAMATIQ_GUARDS has a keyword twice, in different letter case. Remove one.")
    return keywords
