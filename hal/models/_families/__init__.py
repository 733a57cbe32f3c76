"""The table of families, which `hal check` and `hal run` share.

An entry holds what the family's code in transformers fixes, and the defaults of the config fields that it reads.
"""

from hal.models._families import grouped_query, hybrid, indexed, latent, local, pooled

FAMILIES = {
    **grouped_query.FAMILIES,
    **hybrid.FAMILIES,
    **indexed.FAMILIES,
    **local.FAMILIES,
    **pooled.FAMILIES,
    **latent.FAMILIES,
}
