# lazy_loader reads these imports at run time. No submodule may have the same name as an imported name.
from .crawler.api import crawl as crawl
from .errors import GpulinksError as GpulinksError
from .errors import InputError as InputError
from .errors import MissingDependencyError as MissingDependencyError
from .errors import OutputError as OutputError
from .errors import SettingsError as SettingsError
from .errors import TensorError as TensorError
from .errors import TooLargeError as TooLargeError
from .estimators import AffinityPropagation as AffinityPropagation
from .estimators import KMeans as KMeans
from .exports.api import export as export
from .kernels import RegionFeatures as RegionFeatures
from .kernels import affinity_propagation as affinity_propagation
from .kernels import kmeans as kmeans
from .model import Model as Model
from .pages.page import Page as Page
from .pages.parser import read_page as read_page
from .pipeline.api import fit as fit
from .pipeline.api import run as run
from .results import Results as Results
from .results import load as load
from .settings import Settings as Settings
from .vision.decode import read_image as read_image
from .vision.visterms import VistermEncoder as VistermEncoder

__version__: str
