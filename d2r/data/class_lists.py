"""The class numberings of COCO and PASCAL VOC."""

_COCO = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,,stop sign,"
    "parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,,backpack,umbrella,,,"
    "handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,"
    "surfboard,tennis racket,bottle,,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,"
    "broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,potted plant,bed,,dining table,,,toilet,,tv,"
    "laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,,book,clock,vase,"
    "scissors,teddy bear,hair drier,toothbrush"
)
_VOC = (
    "aeroplane,bicycle,bird,boat,bottle,bus,car,cat,chair,cow,diningtable,dog,horse,motorbike,person,"
    "pottedplant,sheep,sofa,train,tvmonitor"
)

COCO91 = {label: name for label, name in enumerate(_COCO.split(","), 1) if name}
"""As in COCO's annotations and torchvision: from 1 to 90, with gaps."""

NAME_LISTS = {
    "coco80": dict(enumerate(COCO91.values())),
    "coco91": COCO91,
    "voc": dict(enumerate(_VOC.split(","))),
}

ID_MAPS = {
    "coco80-to-91": dict(enumerate(COCO91)),
    "coco91-to-80": {label: position for position, label in enumerate(COCO91)},
}
