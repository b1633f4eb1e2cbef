"""The JSON that the routes take and give. /openapi.json is made from these."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

LARGEST_ID = 2**53  # JavaScript counts exactly up to here.
Id = Annotated[int, Field(ge=-LARGEST_ID, le=LARGEST_ID)]
Ids = Annotated[list[Id], Field(min_length=1)]
Edges = Annotated[
    list[int], Field(min_length=4, max_length=4, description="Left, top, right, bottom.")
]
MOST_BOXES = 1000


class Taken(BaseModel):
    """A misspelt key is an error, and `true` is no id."""

    model_config = ConfigDict(extra="forbid", strict=True)


class Label(Taken):
    label: str


class Labels(Taken):
    labels: list[str]


class Reading(Taken):
    label_column: str | None = Field(None, description="As --label-column.")


class Skipping(Taken):
    skip_bad: bool = Field(False, description="Go on without the bad files that the plan names.")


class Selection(Taken):
    ids: Ids


class LabelledSelection(Selection, Label):
    pass


class ClassChange(Taken):
    """Give one of the two."""

    label: str | None = Field(None, description="Its new name.")
    data: dict[str, str] | None = Field(None, description="An empty value takes its key away.")


class Merger(Taken):
    source: str
    target: str


class Undoing(Taken):
    edit: Id | None = Field(None, description="Refuse, unless this is the id of the last edit.")


class TuningRequest(Taken):
    minutes: float = Field(5, gt=0, le=24 * 60)
    accurate: bool = Field(False, description="Change to the accurate recipe too.")
    finder: bool = Field(False, description="Only learn the finder again, and do not tune.")


class LabelledBox(Label):
    box: Edges


class SceneChange(Taken):
    add: list[LabelledBox] = Field([], max_length=MOST_BOXES)
    drop: list[Id] = Field([], description="The ids of boxes.")
    empty: bool | None = Field(None, description="Whether it is known to hold no object.")


class Error(BaseModel):
    error: str = Field(description="The cause and the remedy.")


class Candidate(BaseModel):
    label: str
    probability: float


class Neighbour(BaseModel):
    id: int
    label: str
    path: str


class Answer(BaseModel):
    """As `fewvit predict --json` prints it."""

    model_config = ConfigDict(extra="allow")

    path: str = Field(description="The file's name, or - if it has none.")
    label: str = Field(description="The best class, even when `unknown` is true.")
    confidence: float
    top: list[Candidate]
    unknown: bool | None = Field(description="Null if the index is uncalibrated.")
    familiarity: float = Field(description="The number behind `unknown`. Higher is more familiar.")
    sure: bool | None = Field(description="Null unless an error rate was promised.")
    nearest: str = Field("", description="Left out for FEWVIT_PREDICT_TOKEN, as are neighbours.")
    shortlist: list[str] = []
    data: dict[str, str] = {}
    neighbours: list[Neighbour] = []
    only_class: bool = Field(False, description="If so, `confidence` says nothing.")
    worst_box: Edges | None = Field(None, description="The place least like the good parts.")
    heat: list[list[float]] = Field([], description="Rows over the whole image. 1 is the limit.")
    size: list[int] = Field([], description="With `heat`, the upright image's width and height.")


class Unreadable(Error):
    path: str


class Answers(BaseModel):
    results: list[Answer | Unreadable]


class Object(Answer):
    box: Edges
    score: float = Field(description="That the box holds an object with this label.")


class Detection(BaseModel):
    """As `fewvit detect --json` prints it."""

    path: str
    size: list[int] = Field(description="The upright image's width and height.")
    objects: list[Object]
    counts: dict[str, int] = Field(description="By label, without the unknown objects.")


class Detections(BaseModel):
    results: list[Detection | Unreadable]


class Class(BaseModel):
    label: str
    images: int
    data: dict[str, str]
    samples: list[int] = Field([], description="The ids of its first photos, if asked for.")


class Classes(BaseModel):
    classes: list[Class]
    total: int


class Photo(Neighbour):
    group: str | None
    box: Edges | None = Field(None, description="If it is a part of a scene.")


class Photos(BaseModel):
    photos: list[Photo]
    total: int


class Scene(BaseModel):
    id: int
    path: str
    empty: bool = Field(description="Whether it is known to hold no object.")
    boxes: list[Photo]


class Scenes(BaseModel):
    scenes: list[Scene]
    total: int


class Done(BaseModel):
    """The edit is on the disk."""

    warnings: list[str] = Field([], description="Present only if there are any.")


class Added(Done):
    added: int = Field(description="How many the class did not have yet.")


class AddedScenes(Done):
    ids: list[int]


class Begun(Done):
    upload: str


class Plan(BaseModel):
    layout: str = Field(description="How the files were read.")
    photos: int
    classes: dict[str, int] = Field(description="The number of photos of each label.")
    has_bad: bool = Field(description="Whether going on takes `skip_bad`.")
    warnings: list[str]


class Left(Done):
    left: int


class Moved(Done):
    moved: int


class Dropped(Done):
    dropped: int


class Undone(Done):
    undone: str


class Edit(BaseModel):
    id: int
    summary: str


class Status(BaseModel):
    name: str
    revision: str = Field(description="Every edit changes it.")
    classes: int
    images: int
    scenes: int
    finder: dict[str, Any] | None = Field(description="As in `fewvit index info --json`.")
    inspects: bool
    inbox: int
    inbox_limit: int
    last_edit: Edit | None
    read_only: bool
    collect: bool
    limits: dict[str, int | float]


class Group(BaseModel):
    ids: list[int]
    paths: list[str]
    seen: list[int] = Field(description="How many frames each photo stands for.")
    suggestion: str | None = Field(description="Null for a likely new class.")
    confidence: float | None


class Inbox(BaseModel):
    groups: list[Group]


class Health(BaseModel):
    """These are as `fewvit index info --json` prints them."""

    backbone: str
    estimate: dict[str, Any] | None
    why_no_estimate: str | None
    why_uncalibrated: str | None
    calibration: dict[str, Any]
    why_nothing_is_sure: str | None
    inspection: dict[str, Any] | None
    unlabelled: dict[str, Any] | None
    tuning: dict[str, Any] | None
    advice: str = Field(description="`next_step` or `why_no_estimate`, in the page's words.")


class Suspect(Neighbour):
    likely: str
    probability: float


class Suspects(BaseModel):
    suspects: list[Suspect]


class TuningState(BaseModel):
    state: Literal["idle", "running", "done", "failed", "stopped"]
    finder: bool = Field(False, description="Whether it only learns the finder.")
    stage: str | None = None
    share: float | None = Field(None, description="How much of the stage is done, if known.")
    seconds: float = 0
    error: str | None = None
    warnings: list[str] = []
