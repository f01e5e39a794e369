"""Serve sentence embeddings over HTTP with Ray Serve. Each replica loads its kernels from the database.

python examples/ray_serve.py --db kernels.db
curl localhost:8000 --data 'A cat sleeps.'
"""

import embeddings
import ray
from ray import serve

ray.cloudpickle.register_pickle_by_value(embeddings)  # A cluster's workers do not have that file.


@serve.deployment(max_ongoing_requests=64)
class Service:
    def __init__(self, model, db):
        self.embedder = embeddings.Embedder(model, db)

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0.002)
    async def embed(self, sentences):
        """Embed the requests that came together. The same kernels serve every size of batch and length of text."""
        return self.embedder(sentences).tolist()

    async def __call__(self, request):
        return await self.embed((await request.body()).decode(errors="replace"))


if __name__ == "__main__":
    parser = embeddings.make_parser(__doc__)
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    ray.init(include_dashboard=False)
    serve.start(http_options={"port": arguments.port})
    serve.run(Service.options(num_replicas=arguments.replicas).bind(arguments.model, arguments.db), blocking=True)
