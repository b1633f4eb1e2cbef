from .errors import FewvitError as FewvitError
from .estimator import FewShotClassifier as FewShotClassifier
from .evaluation.check import check as check
from .evaluation.conformance.suite import check_head as check_head
from .evaluation.evaluate import evaluate as evaluate
from .evaluation.explain import explain as explain
from .evaluation.export import export as export
from .heads.contract import Head as Head
from .heads.memory import Memory as Memory
from .heads.memory import class_means as class_means
from .heads.records import Episode as Episode
from .heads.records import Reading as Reading
from .heads.records import Shape as Shape
from .heads.records import Tokens as Tokens
from .heads.registry import register as register
from .images.budget import limit_decoding as limit_decoding
from .images.decoding import count_pixels as count_pixels
from .index import Index as Index
from .networks.model import Model as Model
from .results import Prediction as Prediction
from .training.comparison import episode_eval as episode_eval
from .training.train import train as train

__version__: str
from .datasets.archives import Unpacked as Unpacked
from .datasets.reading import load_data as load_data
from .results import Detection as Detection
