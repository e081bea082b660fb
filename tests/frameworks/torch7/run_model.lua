-- th run_model.lua JOB OUT: runs JOB's model on its input, then makes sure that it can train.
require 'nn'
require 'nngraph'
require 'rnn'

local job = torch.load(arg[1])
local model = torch.load(job.path, job.mode)
model = model.model or model
local parameters = model:parameters()
local x = parameters and parameters[1] and job.input:typeAs(parameters[1]) or job.input
model:evaluate()
if job.earlier then model:forward(job.earlier) end
local y = model:forward(x):clone()
torch.save(arg[2], y:float())

model:clearState()
model:training()
model:getParameters()
model:forward(x)
model:backward(x, y)
