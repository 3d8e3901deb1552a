"""How a paper writes the methods and the benchmarks' tasks."""

METHODS = {
    **{"pib_routed": "PIB (routed)", "pib": "PIB", "vpt": "VPT-Deep", "vpt_shallow": "VPT-Shallow"},
    **{"linear": "Linear", "full": "Full", "bias": "Bias", "lora": "LoRA", "adapter": "Adapter"},
    **{"ssf": "SSF", "adapter_plus": "Adapter+", "vfpt": "VFPT", "pace": "PACE"},
    **{"dora": "DoRA", "convpass": "Convpass", "fact": "FacT"},
    "vpt_published": "VPT-Deep, own recipe",
    **{f"with_{part}": f"+ {part}" for part in ("compression", "sufficiency", "path", "routing")},
}

TASKS = {  # By the part after the benchmark's name.
    **{"cifar": "CIFAR-100", "caltech101": "Caltech101", "dtd": "DTD", "svhn": "SVHN"},
    **{"oxford_flowers102": "Flowers102", "oxford_iiit_pet": "Pets", "sun397": "Sun397"},
    **{"patch_camelyon": "Camelyon", "eurosat": "EuroSAT", "resisc45": "Resisc45"},
    **{"diabetic_retinopathy": "Retinopathy", "clevr_count": "Clevr-Count", "dmlab": "DMLab"},
    **{"clevr_dist": "Clevr-Dist", "kitti": "KITTI-Dist", "dsprites_loc": "dSpr-Loc"},
    **{"dsprites_ori": "dSpr-Ori", "smallnorb_azi": "sNORB-Azim", "smallnorb_ele": "sNORB-Ele"},
    **{
        "cub": "CUB-200",
        "nabirds": "NABirds",
        "flowers": "Flowers",
        "dogs": "Dogs",
        "cars": "Cars",
    },
    **{"food101": "Food-101", "cifar100": "CIFAR-100", "cifar10": "CIFAR-10", "gtsrb": "GTSRB"},
}
