import os

SECRET_KEY = "only for tests"
INSTALLED_APPS = ["django_dramatiq", "shop"]
DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.path.join(os.environ["TEST_FOLDER"], "shop.db")}
}
DRAMATIQ_BROKER = {
    "BROKER": "dramatiq.brokers.redis.RedisBroker",
    "OPTIONS": {"url": os.environ["TEST_BROKER_URL"]},
    "MIDDLEWARE": [
        "dramatiq_guards.RateLimited",
        "support.app.Recorder",
        "dramatiq.middleware.TimeLimit",
        "dramatiq.middleware.Callbacks",
        "dramatiq_guards.WithoutOverlapping",
        "django_dramatiq.middleware.DbConnectionsMiddleware",
        "django_dramatiq.middleware.AdminMiddleware",
        "dramatiq_guards.ThrottlesExceptions",
    ],
}
DRAMATIQ_RESULT_BACKEND = {
    "BACKEND": "dramatiq.results.backends.redis.RedisBackend",
    "BACKEND_OPTIONS": {"url": os.environ["TEST_BROKER_URL"]},
}
