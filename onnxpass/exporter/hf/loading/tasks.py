"""The tasks: which class of transformers loads each, and which results it exports."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from transformers.models.auto import modeling_auto

from onnxpass.errors import InputError, did_you_mean


class Task(NamedTuple):
    """A task that models are exported for.

    Attributes:
        classes: For each Auto class's suffix, the middle of the name of its table of model classes.
        outputs: The results to export. If there are none, every tensor is.
        generates: Whether a model that can generate gets a cache.
    """

    name: str
    classes: dict[str, str]
    outputs: tuple[str, ...] = ("logits",)
    generates: bool = False


# A class that serves several tasks gets the first.
TASKS = (
    Task("image-text-to-text", {"ImageTextToText": "IMAGE_TEXT_TO_TEXT"}, generates=True),
    Task("automatic-speech-recognition", {"SpeechSeq2Seq": "SPEECH_SEQ_2_SEQ", "CTC": "CTC"}, generates=True),
    Task("text2text-generation", {"Seq2SeqLM": "SEQ_TO_SEQ_CAUSAL_LM"}, generates=True),
    Task("text-generation", {"CausalLM": "CAUSAL_LM"}, generates=True),
    Task("fill-mask", {"MaskedLM": "MASKED_LM"}),
    Task("text-classification", {"SequenceClassification": "SEQUENCE_CLASSIFICATION"}),
    Task("token-classification", {"TokenClassification": "TOKEN_CLASSIFICATION"}),
    Task("question-answering", {"QuestionAnswering": "QUESTION_ANSWERING"}, ("start_logits", "end_logits")),
    Task("image-classification", {"ImageClassification": "IMAGE_CLASSIFICATION"}),
    Task("object-detection", {"ObjectDetection": "OBJECT_DETECTION"}, ("logits", "pred_boxes")),
    Task("semantic-segmentation", {"SemanticSegmentation": "SEMANTIC_SEGMENTATION"}),
    Task("depth-estimation", {"DepthEstimation": "DEPTH_ESTIMATION"}, ("predicted_depth",)),
    Task(
        "zero-shot-image-classification",
        {"ZeroShotImageClassification": "ZERO_SHOT_IMAGE_CLASSIFICATION"},
        (),
    ),
    Task("audio-classification", {"AudioClassification": "AUDIO_CLASSIFICATION"}),
    Task("feature-extraction", {"": ""}, ()),
)


def find_task(name: str) -> Task:
    """Return the task of this name.

    Optimum's `-with-past` names work too, as a decoder always has its cache.
    """
    tasks = {task.name: task for task in TASKS}
    if (task := tasks.get(name.removesuffix("-with-past"))) is None:
        hint = did_you_mean(name, tasks) or f"; choose from {', '.join(tasks)}"
        raise InputError(f"there is no task {name!r}{hint}")
    return task


def infer_task(class_names: Iterable[str], config: Any) -> Task | None:
    """Return the task of the first of these classes that has one."""
    for name in class_names:
        for task in TASKS:
            if any(name in _classes(config, *pair) for pair in task.classes.items()):
                return task
    return None


def tasks_of(config: Any) -> list[Task]:
    """Return the tasks for which transformers has a class of this kind of model."""
    return [task for task in TASKS if auto_class(task, config)]


def auto_class(task: Task, config: Any) -> str | None:
    """Return the name of the Auto class that loads this kind of model for the task, or None."""
    return next((_auto(head) for head, table in task.classes.items() if _classes(config, head, table)), None)


def _auto(head: str) -> str:
    return f"AutoModelFor{head}" if head else "AutoModel"


def _classes(config: Any, head: str, table: str) -> list[str]:
    """Return the names of the model classes behind an Auto class: transformers' and the model's own."""
    known = getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES" if table else "MODEL_MAPPING_NAMES")
    own = known.get(config.model_type, ())
    remote = (getattr(config, "auto_map", None) or {}).get(_auto(head))
    return [*([own] if isinstance(own, str) else own), *([remote.rpartition(".")[2]] if remote else [])]
