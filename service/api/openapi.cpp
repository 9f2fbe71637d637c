#include "api/openapi.h"

#include <regex>

#include "protocol/json.h"
#include "spec/schema.h"

namespace lockstep {

std::string renderOpenApiDocument() {
  Json document = parseYaml(
#include "embedded/openapi.yaml.inc"
  );
  Json manifest = Json::parse(std::regex_replace(
      toJsonString(getManifestSchema()), std::regex("#/definitions/"), "#/components/schemas/"));
  Json& schemas = document["components"]["schemas"];
  schemas.update(manifest["definitions"]);
  schemas["Spec"] =
      std::exchange(manifest["properties"]["spec"], {{"$ref", "#/components/schemas/Spec"}});
  manifest.erase("definitions");
  manifest.erase("$schema");
  schemas["Manifest"] = manifest;
  return toJsonString(document, 1);
}

}  // namespace lockstep
