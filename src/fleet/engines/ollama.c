/* Ollama. It has no health, metrics or tokenizer route, and each name that it lists is a model of
 * its own. */
#include "fleet/engines/traits.h"

const kvr_engine_traits kvr_ollama_traits = {
    .name = "ollama",
    .owner = "library",
    .default_name_tag = ":latest",
    .events_advice = "Ollama has none",
};
