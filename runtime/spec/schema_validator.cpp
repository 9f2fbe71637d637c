#include "spec/schema_validator.h"

#include <nlohmann/json.hpp>

// Without this specialization, nlohmann/json would look for conversions of valijson's adapter
// classes while they are still incomplete. The classes are matched by namespace, through ADL,
// because their names differ between valijson versions.
namespace valijson::adapters {
void isAnAdapter(const void* object);  // NOLINT(misc-use-internal-linkage): never defined.
}  // namespace valijson::adapters
template <typename T>
  requires requires(T* object) { isAnAdapter(object); }
struct nlohmann::adl_serializer<T> {};

#include <valijson/adapters/nlohmann_json_adapter.hpp>
#include <valijson/schema.hpp>
#include <valijson/schema_parser.hpp>
#include <valijson/validator.hpp>

namespace lockstep {

bool validateShallow(const Json& value, const Json& schema) {
  using valijson::adapters::NlohmannJsonAdapter;
  Json shallowSchema = schema;
  for (const char* keyword : {"properties", "additionalProperties", "required", "oneOf", "items"}) {
    shallowSchema.erase(keyword);
  }
  valijson::Schema constraints;
  valijson::SchemaParser().populateSchema(NlohmannJsonAdapter(shallowSchema), constraints);
  // Without a results object, valijson stops at the first error, so an overlong string never
  // reaches the regular expression.
  return valijson::Validator().validate(constraints, NlohmannJsonAdapter(value), nullptr);
}

}  // namespace lockstep
