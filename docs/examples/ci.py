"""A CI job: a secret, a cache that outlives the job, and queued steps with time limits.

Restart the daemon while it runs, and nothing changes.
"""

from capsule_client import Client, Mount, SecretMount

STEPS = {
    "test -e /mnt/cache/tool && echo cached || { echo built; touch /mnt/cache/tool; }": 60,
    "sleep 2; echo tested": 30,
    'echo "deploying with $TOKEN"': 30,
    "echo hanging; sleep 600": 0.5,
}

with Client() as client:
    client.set_secret("deploy-token", "not-a-real-token")
    secret = SecretMount("token", "deploy-token", variable="TOKEN")
    with client.start(mounts=[Mount("cache", volume="ci-cache")], secret_mounts=[secret]) as capsule:
        for queued in [capsule.exec(step, maximum_duration=seconds) for step, seconds in STEPS.items()]:
            entry = capsule.get_command(queued.id)
            print(entry.status, entry.output_standard, end="", flush=True)
    client.delete_secret("deploy-token")
