"""Prints the TrainingJob CRD, derived from the manifest's JSON Schema. scripts/generate runs it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

Schema = dict[str, Any]

ROOT = Path(__file__).parent.parent
MANIFEST = json.loads((ROOT / "runtime/spec/training-job.schema.json").read_text())
OPENAPI = yaml.safe_load((ROOT / "service/api/openapi.yaml").read_text())

# `default` is not copied, because the API server would write it into every object.
COPIED_KEYWORDS = ("type", "description", "enum", "required", "pattern", "minimum", "maximum")
COPIED_SIZE_KEYWORDS = ("minItems", "maxItems", "minLength", "maxLength")

# CEL rules, so that the API server rejects an invalid spec at admission. The operator could report
# the error only later, in the status.
RULES = {
    "!has(self.minReplicas) || self.minReplicas <= self.replicas": (
        "minReplicas is more than replicas, so the job would never run"
    ),
    "self.replicas * self.?workersPerPod.orValue(1) <= 16384": "a job has at most 16,384 workers",
    "has(self.command) || has(self.model) && has(self.data) && has(self.training)": (
        "give model, data and training, or a command"
    ),
    "!has(self.training) || has(self.training.epochs) != has(self.training.steps)": (
        "set exactly one of epochs and steps"
    ),
    "!self.?training.?reproducible.orValue(false) || "
    "self.training.?microBatchSize == oldSelf.training.?microBatchSize": (
        "training.microBatchSize is immutable when training.reproducible is true"
    ),
}

# The columns of `kubectl get`: (name, type, jsonPath, priority).
COLUMNS = [
    ("Phase", "string", ".status.phase", 0),
    ("Reason", "string", ".status.conditions[0].reason", 0),
    ("Pods", "integer", ".status.replicas", 0),
    ("Step", "integer", ".status.step", 0),
    ("Of", "integer", ".status.totalSteps", 0),
    ("Loss", "number", ".status.loss", 0),
    ("Accuracy", "number", ".status.validation.accuracy", 0),
    ("Samples/s", "number", ".status.samplesPerSecond", 1),
    ("Restarts", "integer", ".status.restarts", 1),
    ("Age", "date", ".metadata.creationTimestamp", 0),
]


def resolve_ref(schema: Schema) -> Schema:
    return dict(MANIFEST["definitions"][Path(schema["$ref"]).name] if "$ref" in schema else schema)


def make_structural(reference: Schema, enclosing_refs: tuple[str, ...] = ()) -> Schema:
    """Converts to a Kubernetes structural schema.

    The properties of all branches of a oneOf are merged into one object, so the operator, not the
    API server, checks that a value matches one branch.
    """
    schema = resolve_ref(reference)
    if (definition := reference.get("$ref", "")) in enclosing_refs and "oneOf" in schema:
        # A structural schema cannot be recursive.
        return {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    enclosing_refs = (*enclosing_refs, definition) if definition else enclosing_refs
    result = {key: schema[key] for key in COPIED_KEYWORDS + COPIED_SIZE_KEYWORDS if key in schema}
    result.setdefault("type", "string")
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if exclusive in schema:
            result |= {bound: schema[exclusive], exclusive: True}
    if "items" in schema:
        result["items"] = make_structural(schema["items"], enclosing_refs)
    fields = dict(schema.get("properties", {}))
    for branch in schema.get("oneOf", []):
        fields |= {
            name: field for name, field in branch["properties"].items() if name not in fields
        }
    if fields:
        result["properties"] = {
            name: make_structural(field, enclosing_refs) for name, field in fields.items()
        }
    elif result["type"] == "object":
        result["x-kubernetes-preserve-unknown-fields"] = True
    return result


def has_mutable_field(schema: Schema) -> bool:
    return "x-mutable" in schema or any(
        map(has_mutable_field, schema.get("properties", {}).values())
    )


def find_immutable_fields(schema: Schema, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    for name, field in schema["properties"].items():
        if not has_mutable_field(field):
            yield (*path, name)
        elif "x-mutable" not in field:
            yield from find_immutable_fields(field, (*path, name))


def make_immutability_rule(path: tuple[str, ...]) -> str:
    """Returns a CEL rule that the field at `path` is unchanged.

    It avoids CEL's optional values, because the API server estimates their comparison at unbounded
    cost.
    """
    fields = [".".join(path[: depth + 1]) for depth in range(len(path))]
    is_set, was_set = (
        " && ".join(f"has({root}.{field})" for field in fields) for root in ("self", "oldSelf")
    )
    return f"{is_set} ? {was_set} && self.{fields[-1]} == oldSelf.{fields[-1]} : !({was_set})"


def make_spec_schema() -> Schema:
    source = MANIFEST["properties"]["spec"]
    rules = dict(RULES)
    for path in find_immutable_fields(source):
        rules[make_immutability_rule(path)] = f"{'.'.join(path)} is immutable"
    spec = make_structural(source)
    # `kubectl scale` and autoscalers require spec.replicas to be set.
    spec["properties"]["replicas"]["default"] = source["properties"]["replicas"]["default"]
    spec["x-kubernetes-validations"] = [
        {"rule": rule, "message": message} for rule, message in rules.items()
    ]
    return spec


def make_status_schema() -> Schema:
    status = make_structural(OPENAPI["components"]["schemas"]["Status"])
    status["properties"] |= {
        "selector": {"type": "string", "description": "The label selector of the job's pods."},
        "record": {"type": "string", "description": "The operator's internal state."},
    }
    return status


def make_crd() -> Schema:
    version = {
        "name": "v1alpha1",
        "served": True,
        "storage": True,
        "subresources": {
            "status": {},
            "scale": {
                "specReplicasPath": ".spec.replicas",
                "statusReplicasPath": ".status.replicas",
                "labelSelectorPath": ".status.selector",
            },
        },
        "additionalPrinterColumns": [
            dict(zip(("name", "type", "jsonPath", "priority"), column, strict=True))
            for column in COLUMNS
        ],
        "schema": {
            "openAPIV3Schema": {
                "type": "object",
                "description": "An elastic, data-parallel training job.",
                "required": ["spec"],
                "properties": {"spec": make_spec_schema(), "status": make_status_schema()},
            }
        },
    }
    names = {"kind": "TrainingJob", "plural": "trainingjobs", "shortNames": ["tj"]}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "trainingjobs.lockstep.dev"},
        "spec": {
            "group": "lockstep.dev",
            "scope": "Namespaced",
            "names": names,
            "versions": [version],
        },
    }


if __name__ == "__main__":
    print("# Made by scripts/generate from the manifest's schema.")
    # The JSON round trip copies shared objects, which YAML would otherwise write as aliases.
    plain = json.loads(json.dumps(make_crd()))
    print(yaml.safe_dump(plain, sort_keys=False, default_flow_style=None, width=100), end="")
