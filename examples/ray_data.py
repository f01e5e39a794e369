"""Embed each line of some text files with Ray Data, and write Parquet. Each actor loads its kernels from the database.

python examples/ray_data.py --db kernels.db sentences.txt vectors/
"""

import embeddings
import ray

ray.cloudpickle.register_pickle_by_value(embeddings)  # A cluster's workers do not have that file.


class AddEmbeddings:
    def __init__(self, model, db):
        self.embedder = embeddings.Embedder(model, db)

    def __call__(self, batch):
        return batch | {"embedding": self.embedder(batch["text"].tolist())}


if __name__ == "__main__":
    parser = embeddings.make_parser(__doc__)
    parser.add_argument("--actors", type=int, default=1)
    parser.add_argument("text", help="a file or a folder, with one sentence on each line")
    parser.add_argument("output", help="the folder for the Parquet files")
    arguments = parser.parse_args()
    ray.init(include_dashboard=False)
    ray.data.read_text(arguments.text).map_batches(
        AddEmbeddings,
        fn_constructor_args=(arguments.model, arguments.db),
        batch_size=32,
        compute=ray.data.ActorPoolStrategy(size=arguments.actors),
    ).write_parquet(arguments.output)
