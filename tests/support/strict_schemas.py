"""The providers' rules for the schema of constrained output, for `strict_providers`."""

import json

from support.sdk_types import Invalid

BOUNDS = {"minimum", "maximum", "multipleOf", "minLength", "maxLength", "maxItems", "uniqueItems"}
NOT_STRICT = {"oneOf", "allOf", "not", "default", "uniqueItems", "propertyNames", "prefixItems"}
GEMINI_KEYWORDS = {
    *("$id", "$defs", "$ref", "$anchor", "type", "format", "title", "description", "enum", "items"),
    *("prefixItems", "minItems", "maxItems", "minimum", "maximum", "anyOf", "oneOf", "properties"),
    *("additionalProperties", "required"),
}


def require(condition, problem):
    if not condition:
        raise Invalid(problem)


def nodes(schema):
    """Yield a schema and every schema inside it."""
    yield schema
    inner = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    inner += [*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")]
    for node in inner:
        if isinstance(node, dict):
            yield from nodes(node)


def is_recursive(root, schema=None, path=()):
    for node in nodes(schema or {**root, "$defs": {}}):
        name = node.get("$ref", "").rpartition("/")[2]
        if name and (name in path or is_recursive(root, root["$defs"][name], (*path, name))):
            return True
    return False


def optional_count(node):
    return len(node.get("properties", {}).keys() - node.get("required", ()))


def check_closed(schema):
    require(schema.get("type") == "object", "The root of the schema must be an object.")
    for node in nodes(schema):
        require(node.keys() & {"type", "anyOf", "$ref"}, "A schema must have a type.")
        is_open = node.get("type") == "object" and node.get("additionalProperties") is not False
        require(not is_open, "'additionalProperties' must be explicitly set to false.")


def check_claude_format(body):
    if output_format := body.get("output_config", {}).get("format"):
        schema = output_format["schema"]
        check_closed(schema)
        require(not is_recursive(schema), "Recursive schemas are not supported.")
        require(not any(node.keys() & BOUNDS for node in nodes(schema)), "Unsupported bound.")
        require(sum(map(optional_count, nodes(schema))) <= 24, "Too many optional parameters.")
        require(json.dumps(schema).count('"anyOf"') <= 16, "Too many parameters with unions.")


def check_openai_format(named):
    if not (named and "schema" in named):
        return
    require(named["schema"].get("type") == "object", "The root of the schema must be an object.")
    if named.get("strict"):
        check_closed(named["schema"])
        for node in nodes(named["schema"]):
            require(not optional_count(node), "'required' must have every key in properties.")
            require(not node.keys() & NOT_STRICT, "A keyword is not permitted in strict mode.")
            require("$ref" not in node or len(node) == 1, "$ref cannot have keywords.")


def check_gemini_format(body):
    config = body["generationConfig"]
    if schema := config.get("responseJsonSchema"):
        require(config.get("responseMimeType") == "application/json", "A schema needs JSON.")
        require(
            "tools" not in body or not body["model"].startswith("gemini-2"),
            "Function calling with a response mime type: 'application/json' is unsupported",
        )
        require(not is_recursive(schema), "A schema may not require itself.")
        for node in nodes(schema):
            require(node.keys() <= GEMINI_KEYWORDS, "Unsupported keyword.")
            require("$ref" not in node or len(node) == 1, "$ref cannot have keywords.")
            require(all(type(v) in (str, int, float) for v in node.get("enum", ())), "Bad enum.")
