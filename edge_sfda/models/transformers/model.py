from edge_sfda.models.model import ModuleModel


class TransformersModel(ModuleModel):
    @classmethod
    def recognises(cls, source: str) -> bool:
        return False
